#include "transfer/ring.h"

#include "residency/fault.h"
#include "residency/vbar.h"
#include "transfer/weight.h"

#define EACH_SLOT(self)                                                                            \
    for (ring_slot *slot = (self)->slots; slot < (self)->slots + RING_SLOTS; slot++)

bool ring_is_leased(const ring *self) {
    for (unsigned i = 0; i < RING_SLOTS; i++) {
        if (self->slots[i].state == SLOT_LEASED) return true;
    }
    return false;
}

void ring_clear(ring *self) {
    EACH_SLOT(self) { slot->state = SLOT_FREE; }
    self->head = 0;
}

int ring_apply_plan(ring *self) {
    aimdo_vbar *vbar = self->vbar;
    if (!vbar || (vbar->size == self->planned_bytes && vbar->page_bytes == self->page_bytes))
        return AIMDO_OK;
    if (self->graph_count || ring_is_leased(self)) return AIMDO_OK;
    upload_finish_queuing_all(self->uploads);
    int status = aimdo_vbar_destroy(vbar);
    if (status != AIMDO_OK) return status;
    ring_clear(self);
    self->vbar = NULL;
    self->usable_bytes = 0;
    return AIMDO_OK;
}

uint64_t ring_bytes_for(const aimdo_weight *weight) {
    return weight_skew(weight) + weight->host.size;
}

/* What we could hold if every weight gave way. */
static uint64_t affordable_bytes(aimdo_device *device) {
    os_lock(&device->state);
    int64_t bytes = (int64_t)device->budget.held_bytes + budget_spare_bytes(&device->budget, 0);
    os_unlock(&device->state);
    return bytes > 0 ? (uint64_t)bytes : 0;
}

bool ring_map(ring *self, uint64_t needed_bytes) {
    if (ring_apply_plan(self) != AIMDO_OK) return false;
    if (!self->vbar && vbar_create_scratch(self->uploads->device, self->planned_bytes,
                                           self->page_bytes, &self->vbar) != AIMDO_OK)
        return false;
    uint64_t page_bytes = self->vbar->page_bytes;
    uint64_t bytes = affordable_bytes(self->uploads->device) / page_bytes * page_bytes;
    if (bytes < needed_bytes) bytes = round_up(needed_bytes, page_bytes);
    bytes = least(bytes, self->vbar->size);
    if (vbar_force(self->vbar, 0, bytes) <= 0) return false;
    aimdo_vbar_unpin(self->vbar, 0, bytes);
    self->usable_bytes = bytes;
    return true;
}

uint64_t ring_mapped_bytes(const ring *self) {
    aimdo_vbar_info info = {0};
    if (self->vbar) aimdo_vbar_describe(self->vbar, &info);
    return info.resident_bytes;
}

static bool overlaps(const ring_slot *slot, uint64_t offset, uint64_t size) {
    return slot->state != SLOT_FREE && slot->offset < offset + size &&
           offset < slot->offset + slot->size;
}

static bool is_reusable(ring *self, const ring_slot *slot) {
    /* Workers queue pieces in no fixed order, so a late one could land on its successor. */
    return slot->state == SLOT_SPENT ||
           (slot->state == SLOT_MISPREDICTED && !upload_is_queuing(self->uploads, &slot->copy));
}

/* Every later upload is on the same stream, so one wait covers the whole slot. */
static bool retire(const ring *self, ring_slot *slot) {
    int code = DRIVER_OK;
    if (slot->was_read) RETRY(code, driver.order_after_event(self->uploads->stream, slot->spent));
    if (code == DRIVER_OK) slot->state = SLOT_FREE;
    return code == DRIVER_OK;
}

int ring_retire_all(ring *self) {
    EACH_SLOT(self) {
        if (slot->state != SLOT_FREE && !retire(self, slot))
            return fail(AIMDO_DRIVER_FAILED, "could not wait for the ring's readers");
    }
    self->head = 0;
    return AIMDO_OK;
}

static ring_slot *unused_slot(ring *self) {
    ring_slot *oldest = NULL;
    EACH_SLOT(self) {
        if (slot->state == SLOT_FREE) return slot;
        if ((!oldest || slot->serial < oldest->serial) && is_reusable(self, slot)) oldest = slot;
    }
    return oldest && retire(self, oldest) ? oldest : NULL;
}

static ring_slot *claim_at(ring *self, aimdo_weight *weight, uint64_t start) {
    uint64_t offset = start + weight_skew(weight);
    uint64_t size = weight->host.size;
    if (self->launching || offset + size > self->usable_bytes) return NULL;
    EACH_SLOT(self) {
        if (overlaps(slot, offset, size) && !is_reusable(self, slot)) return NULL;
    }
    EACH_SLOT(self) {
        if (overlaps(slot, offset, size) && !retire(self, slot)) return NULL;
    }
    ring_slot *slot = unused_slot(self);
    int64_t signature = slot ? vbar_pin_resident(self->vbar, offset, size) : 0;
    if (!signature) return NULL;
    slot->state = SLOT_EXPECTED;
    slot->expected_uses = 1;
    slot->was_read = false;
    slot->weight = weight;
    slot->offset = offset;
    slot->size = size;
    slot->serial = ++self->serial;
    slot->copy.signature = signature;
    self->head = round_up(offset + size, HOME_ALIGNMENT);
    return slot;
}

ring_slot *ring_claim(ring *self, aimdo_weight *weight) {
    if (!self->vbar) return NULL;
    bool wraps = self->head + ring_bytes_for(weight) > self->usable_bytes;
    return claim_at(self, weight, wraps ? 0 : self->head);
}

ring_slot *ring_claim_now(ring *self, aimdo_weight *weight) {
    ring_slot *claimed = ring_claim(self, weight);
    if (claimed) return claimed;
    upload_finish_queuing_all(self->uploads);
    claimed = claim_at(self, weight, 0);
    EACH_SLOT(self) {
        if (claimed || slot->state != SLOT_LEASED) continue;
        claimed = claim_at(self, weight, round_up(slot->offset + slot->size, HOME_ALIGNMENT));
    }
    return claimed;
}

static bool holds(const ring_slot *slot, const aimdo_weight *weight) {
    return slot->state != SLOT_FREE && slot->weight == weight;
}

/* Keeping one that is about to be overwritten would hold up the uploads behind it. */
static bool is_recent(const ring *self, const ring_slot *slot) {
    uint64_t head = self->head > slot->offset ? self->head : self->head + self->usable_bytes;
    return head - slot->offset <= self->usable_bytes / 2;
}

bool ring_expect_again(ring *self, const aimdo_weight *weight) {
    ring_slot *newest = NULL;
    EACH_SLOT(self) {
        if (holds(slot, weight) && (!newest || slot->serial > newest->serial)) newest = slot;
    }
    if (!newest || !(newest->state == SLOT_MISPREDICTED || is_recent(self, newest))) return false;
    bool spent = newest->state == SLOT_SPENT;
    if (spent &&
        vbar_peek(self->vbar, newest->offset, newest->size, newest->copy.signature) != RANGE_INTACT)
        return false;
    newest->expected_uses++;
    if (newest->state != SLOT_LEASED) newest->state = SLOT_EXPECTED;
    return true;
}

ring_slot *ring_find(ring *self, const aimdo_weight *weight) {
    ring_slot *expected = NULL;
    ring_slot *other = NULL;
    EACH_SLOT(self) {
        if (!holds(slot, weight) || slot->state == SLOT_LEASED) continue;
        ring_slot **oldest = slot->state == SLOT_EXPECTED ? &expected : &other;
        if (!*oldest || slot->serial < (*oldest)->serial) *oldest = slot;
    }
    return expected ? expected : other;
}

static void clear_weight(ring *self, ring_slot *slot) {
    upload_finish_queuing(self->uploads, &slot->copy);
    slot->weight = NULL;
    slot->expected_uses = 0;
    if (slot->state != SLOT_LEASED) slot->state = slot->was_read ? SLOT_SPENT : SLOT_FREE;
}

bool ring_lease(ring *self, ring_slot *slot, void *stream) {
    /* Its one event can follow only one stream. */
    bool shared = slot->was_read && slot->reader != stream;
    int64_t signature = shared ? 0 : vbar_pin_resident(self->vbar, slot->offset, slot->size);
    if (!signature || signature != slot->copy.signature) {
        if (signature) aimdo_vbar_unpin(self->vbar, slot->offset, slot->size);
        clear_weight(self, slot);
        return false;
    }
    slot->state = SLOT_LEASED;
    if (slot->expected_uses) slot->expected_uses--;
    return true;
}

int ring_release(ring *self, uint64_t address, void *stream) {
    EACH_SLOT(self) {
        if (slot->state != SLOT_LEASED || vbar_address_of(self->vbar, slot->offset) != address)
            continue;
        int code = DRIVER_OK;
        if (!slot->spent) RETRY(code, driver.create_event(EVENT_ORDERS_STREAMS, &slot->spent));
        if (code == DRIVER_OK) RETRY(code, driver.record_event(slot->spent, stream));
        slot->was_read = true;
        slot->reader = stream;
        slot->state = slot->expected_uses ? SLOT_EXPECTED : SLOT_SPENT;
        if (code != DRIVER_OK) {
            slot->state = SLOT_FREE;
            RETRY(code, driver.wait_for_stream(stream));
        }
        aimdo_vbar_unpin(self->vbar, slot->offset, slot->size);
        return check_driver(code, "order the ring's reuse");
    }
    return fail(AIMDO_MISUSE, "that address is not leased");
}

void ring_mark_mispredicted(ring *self) {
    EACH_SLOT(self) {
        slot->expected_uses = 0;
        if (slot->state == SLOT_EXPECTED) slot->state = SLOT_MISPREDICTED;
    }
}

void ring_forget(ring *self, const aimdo_weight *weight) {
    EACH_SLOT(self) {
        if (holds(slot, weight)) clear_weight(self, slot);
    }
}
