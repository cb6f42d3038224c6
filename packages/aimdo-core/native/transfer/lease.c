#include "transfer/lease.h"

#include <stdlib.h>
#include <string.h>

#include "residency/fault.h"
#include "residency/vbar.h"
#include "transfer/pagelock.h"
#include "transfer/transfer.h"

/* A call starts with host work, and with a full ring the bus would sit that out. So only this part
 * of the ring is filled for the next call before it begins. */
#define RING_PER_NEXT_CALL 4

/* Those bytes of it. `offset` is where the whole would go, and the copy takes over one pin there.
 */
static void upload(aimdo_weight *weight, device_copy *copy, aimdo_vbar *vbar, uint64_t offset,
                   uint64_t begin, uint64_t end) {
    transfer *engine = weight->set->transfer;
    weight->uploaded = true;
    if (!weight->last_use && !weight->gambled_on) {
        weight->gambled_on = true;
        weight->set->gambled_bytes += weight->host.size;
    }
    host_source source = weight->host;
    source.size = end - begin;
    if (source.file)
        source.file_offset += begin;
    else
        source.address += begin;
    locked_part locked = source.size == weight->host.size ? weight->locked : (locked_part){0};
    weight->set->uploaded_bytes += source.size;
    engine->uploaded_bytes += source.size;
    /* Where the device's memory is RAM, the system's cache would be a second copy. */
    source.cold = engine->device->hardware.integrated && copy == &weight->home;
    uint64_t began = os_now_ns();
    upload_start(&engine->uploads, copy, source, locked, vbar, offset + begin);
    /* With nothing page-locked it is the host that waits, and the device sees no stall. */
    if (!locked.size && !engine->uploads.worker_count)
        stall_add(&engine->stalls, &weight->set->stalls, os_now_ns() - began);
}

/* Page-locking costs more than one staged upload, so it waits for the second. */
static void note_streaming(aimdo_weight *weight) {
    if (weight->streamed_before) pagelock_weight(weight);
    weight->streamed_before = true;
}

static void stream_into(aimdo_weight *weight, ring_slot *slot) {
    note_streaming(weight);
    upload(weight, &slot->copy, weight->set->transfer->ring.vbar, slot->offset, 0,
           weight->host.size);
}

static bool awaits_fence(const aimdo_weight *weight) {
    return weight->set->transfer->fences < weight->fences_due;
}

static void upload_home(aimdo_weight *weight, uint64_t begin, uint64_t end) {
    vbar_pin_resident(weight->set->vbar, weight->offset + begin, end - begin);
    upload(weight, &weight->home, weight->set->vbar, weight->offset, begin, end);
}

/* A failure stays in the copy, for whoever awaits it. */
static void upload_stale_parts(aimdo_weight *weight) {
    uint64_t begin = 0;
    uint64_t end = 0;
    for (bool first = true; stale_take(&weight->stale, weight->host.size, &begin, &end);
         first = false) {
        if (!first && upload_finish_queuing(&weight->set->transfer->uploads, &weight->home)) return;
        upload_home(weight, begin, end);
    }
}

/* The home is pinned, and has this signature, which its copy has not. */
static int fill_home(aimdo_weight *weight, int64_t signature) {
    int status = awaits_fence(weight) ? transfer_fence(weight->set->transfer) : AIMDO_OK;
    if (status != AIMDO_OK) return status;
    /* A part might run out of the span that we have locked. */
    bool in_parts =
        signature == weight->stale.signature && (!weight->locked.size || weight->locked_by_owner);
    weight->home.signature = signature;
    weight->stale.signature = 0;
    if (in_parts)
        upload_stale_parts(weight);
    else
        upload_home(weight, 0, weight->host.size);
    return AIMDO_OK;
}

static int unpin_home(const aimdo_weight *weight) {
    return aimdo_vbar_unpin(weight->set->vbar, weight->offset, weight->host.size);
}

/* False if it has to wait for room in the ring, or for the workers. */
static bool prefetch_weight(transfer *engine, aimdo_weight *weight) {
    aimdo_vbar *vbar = weight->set->vbar;
    uint64_t size = weight->host.size;
    vbar_presence presence = vbar_peek(vbar, weight->offset, size, weight->home.signature);
    if (presence == RANGE_INTACT) return true;
    if (weight->closed || forecast_rules_out(&engine->forecast, weight)) return true;
    /* Experts that are never routed to, and other dead weights, waste one ringful at most. */
    if (!weight->last_use && !weight->gambled_on &&
        weight->set->gambled_bytes >= engine->ring.planned_bytes)
        return false;
    if (presence == RANGE_MAY_STAY) {
        if (awaits_fence(weight)) return true; /* a guess is not worth one */
        if (upload_is_backlogged(&engine->uploads)) return false;
        int64_t signature = aimdo_vbar_fault(vbar, weight->offset, size);
        if (signature > 0) {
            if (signature != weight->home.signature) fill_home(weight, signature);
            unpin_home(weight);
            return true;
        }
    }
    if (ring_bytes_for(weight) > engine->ring.planned_bytes) return true;
    if (ring_expect_again(&engine->ring, weight)) return true;
    if (engine->past_call_end &&
        engine->next_call_bytes >= engine->ring.usable_bytes / RING_PER_NEXT_CALL)
        return false;
    ring_slot *slot = ring_claim(&engine->ring, weight);
    if (!slot) return false;
    engine->next_call_bytes += size;
    stream_into(weight, slot);
    return true;
}

static void prefetch(transfer *engine) {
    for (;; engine->prepared++) {
        aimdo_weight *next = forecast_peek(&engine->forecast, engine->prepared);
        engine->prefetch_blocked = next != NULL;
        if (!next) return;
        bool due_now = engine->call_starting && engine->prepared == 0;
        if (next->opens_call && !due_now && !engine->past_call_end) {
            engine->past_call_end = true;
            engine->next_call_bytes = 0;
        }
        if (!prefetch_weight(engine, next)) return;
    }
}

void aimdo_transfer_begin_call(aimdo_device *device) {
    transfer *engine = device->transfer;
    driver_scope scope = transfer_enter(engine);
    engine->call_starting = true;
    engine->forecast.count_at_call = engine->forecast.count;
    engine->past_call_end = false;
    if (!aimdo_capture_active()) prefetch(engine);
    transfer_leave(engine, scope);
}

static void note_use(transfer *engine, aimdo_weight *weight) {
    if (weight->gambled_on) weight->set->gambled_bytes -= weight->host.size;
    weight->gambled_on = false;
    weight->repeats = forecast_is_repeat(&engine->forecast, weight);
    if (!forecast_observe(&engine->forecast, weight))
        transfer_rethink(engine);
    else if (engine->prepared)
        engine->prepared--;
    if (engine->call_starting) weight->opens_call = true;
    if (weight->opens_call) engine->past_call_end = false;
    engine->call_starting = false;
}

static ring_slot *lease_slot(transfer *engine, aimdo_weight *weight, void *stream) {
    ring *ring = &engine->ring;
    ring_slot *slot = ring_find(ring, weight);
    if (slot && ring_lease(ring, slot, stream)) return slot;

    if (ring_bytes_for(weight) > ring->planned_bytes) return NULL;
    transfer_rethink(engine);
    slot = ring_map(ring, ring_bytes_for(weight)) ? ring_claim_now(ring, weight) : NULL;
    if (!slot) return NULL;
    /* The claim's pin keeps the slot intact, so this cannot fail. */
    ring_lease(ring, slot, stream);
    stream_into(weight, slot);
    return slot;
}

static int64_t force_home(transfer *engine, aimdo_weight *weight) {
    upload_finish_queuing_all(&engine->uploads);
    return vbar_force(weight->set->vbar, weight->offset, weight->host.size);
}

/* Makes `stream` wait for the copy, unless it has already arrived. */
static int await_copy(transfer *engine, aimdo_weights *set, device_copy *copy, void *stream) {
    if (!copy->in_flight) return AIMDO_OK;
    if (!upload_is_queuing(&engine->uploads, copy) && copy->code == DRIVER_OK &&
        driver.query_event(copy->ready) == DRIVER_OK) {
        copy->in_flight = false;
        return upload_check_source(copy);
    }
    stall_probe *probe = stall_begin(&engine->stalls, stream);
    int status = upload_finish_queuing(&engine->uploads, copy);
    if (status != AIMDO_OK) return status;
    int code;
    RETRY(code, driver.order_after_event(stream, copy->ready));
    stall_end(&engine->stalls, probe, stream, &set->stalls);
    return code == DRIVER_OK ? upload_check_source(copy) : check_driver(code, "wait for a weight");
}

static bool is_home(const aimdo_weight *weight, uint64_t address) {
    return address == vbar_address_of(weight->set->vbar, weight->offset);
}

static int end_lease(transfer *engine, aimdo_weight *weight, uint64_t address, void *stream) {
    if (is_home(weight, address)) return unpin_home(weight);
    return ring_release(&engine->ring, address, stream);
}

typedef ring_slot *(*detour)(transfer *engine, aimdo_weight *weight, void *stream);

static int prepare_lease(const aimdo_weight *weight, void *stream) {
    if (weight->closed) return fail(AIMDO_CLOSED, "the weight has been moved");
    if (driver.is_capturing(stream))
        return fail(AIMDO_CAPTURING, "an offloaded weight has no fixed address for a graph");
    transfer *engine = weight->set->transfer;
    if (engine->lease_count < engine->lease_capacity) return AIMDO_OK;
    uint64_t capacity = 2 * (engine->lease_capacity + 1);
    lease_record *larger = realloc(engine->leases, capacity * sizeof *larger);
    if (!larger) return fail(AIMDO_EXHAUSTED, "no host memory for a lease");
    engine->leases = larger;
    engine->lease_capacity = capacity;
    return AIMDO_OK;
}

/* Returns the address of a pinned copy, or 0 if there is no room. */
static int64_t pin_copy(transfer *engine, aimdo_weight *weight, void *stream, detour find_slot) {
    aimdo_weights *set = weight->set;
    int64_t signature = aimdo_vbar_fault(set->vbar, weight->offset, weight->host.size);
    ring_slot *slot = signature == 0 && find_slot ? find_slot(engine, weight, stream) : NULL;
    if (slot && weight->repeats) {
        set->repeated_bytes += weight->host.size;
        if (!slot->was_read) set->resent_bytes += weight->host.size;
    }
    if (signature == 0 && !slot) {
        signature = force_home(engine, weight);
        if (signature > 0) note_streaming(weight);
    } else if (signature > 0 && signature != weight->home.signature) {
        /* The watermark has risen over it, and the ring may hold it in vain. */
        transfer_rethink(engine);
    }
    if (signature <= 0 && !slot) return signature;
    if (!slot && signature != weight->home.signature) {
        int status = fill_home(weight, signature);
        if (status != AIMDO_OK) {
            unpin_home(weight);
            return status;
        }
    }

    prefetch(engine);
    uint64_t address = slot ? vbar_address_of(engine->ring.vbar, slot->offset)
                            : vbar_address_of(set->vbar, weight->offset);
    int status = await_copy(engine, set, slot ? &slot->copy : &weight->home, stream);
    if (status == AIMDO_OK) return (int64_t)address;
    end_lease(engine, weight, address, stream);
    return status;
}

static int64_t lease(transfer *engine, aimdo_weight *weight, void *stream, detour find_slot,
                     bool lasting) {
    note_use(engine, weight);
    int64_t address = pin_copy(engine, weight, stream, find_slot);
    /* That may have been a prefetch, which failed for a reason that has since passed. */
    if (address < 0) address = pin_copy(engine, weight, stream, find_slot);
    if (address <= 0) return address;
    weight->set->lease_count++;
    engine->leases[engine->lease_count++] =
        (lease_record){weight, (uint64_t)address, aimdo_thread_number(), stream, lasting};
    engine->leases_granted++;
    return address;
}

static int64_t acquire(aimdo_weight *weight, void *stream, detour find_slot, bool lasting) {
    transfer *engine = weight->set->transfer;
    driver_scope scope = transfer_enter(engine);
    int64_t result = prepare_lease(weight, stream);
    if (result == AIMDO_OK) result = lease(engine, weight, stream, find_slot, lasting);
    transfer_leave(engine, scope);
    return result;
}

int64_t aimdo_weight_acquire(aimdo_weight *weight, void *stream) {
    return acquire(weight, stream, lease_slot, false);
}

int64_t aimdo_weight_acquire_at_home(aimdo_weight *weight, void *stream) {
    return acquire(weight, stream, NULL, true);
}

int64_t aimdo_weight_acquire_if_room(aimdo_weight *weight, void *stream) {
    transfer *engine = weight->set->transfer;
    driver_scope scope = transfer_enter(engine);
    int64_t result = prepare_lease(weight, stream);
    if (result == AIMDO_OK)
        result = aimdo_vbar_fault(weight->set->vbar, weight->offset, weight->host.size);
    if (result > 0) {
        result = lease(engine, weight, stream, NULL, false);
        unpin_home(weight);
    }
    transfer_leave(engine, scope);
    return result;
}

static int strike(transfer *engine, lease_record *record, void *stream) {
    lease_record struck = *record;
    size_t later = (size_t)(engine->leases + --engine->lease_count - record);
    memmove(record, record + 1, later * sizeof *record);
    struck.weight->set->lease_count--;
    return end_lease(engine, struck.weight, struck.address, stream);
}

/* The newest, so that an operation's is found before a lasting one. */
static lease_record *find_own(transfer *engine, const aimdo_weight *weight, uint64_t address) {
    uint64_t thread = aimdo_thread_number();
    for (uint64_t i = engine->lease_count; i--;) {
        lease_record *record = &engine->leases[i];
        if (record->weight == weight && record->address == address && record->thread == thread)
            return record;
    }
    return NULL;
}

int aimdo_weight_release(aimdo_weight *weight, uint64_t address, void *stream) {
    transfer *engine = weight->set->transfer;
    os_lock(&engine->lock);
    /* A model that fits then makes no driver call here. */
    bool idle = is_home(weight, address) && !engine->prefetch_blocked;
    driver_scope scope;
    if (!idle) driver.enter(&engine->device->hardware, &scope);
    lease_record *record = find_own(engine, weight, address);
    int status =
        record ? strike(engine, record, stream) : fail(AIMDO_MISUSE, "that address is not leased");
    if (status == AIMDO_OK && !idle) prefetch(engine);
    if (!idle) driver.leave(&engine->device->hardware, &scope);
    os_unlock(&engine->lock);
    return status;
}

static void abandon(transfer *engine, uint64_t thread, bool lasting_too, const aimdo_weights *set) {
    driver_scope scope = transfer_enter(engine);
    for (uint64_t i = engine->lease_count; i--;) {
        lease_record *record = &engine->leases[i];
        if (record->weight->set == set ||
            (record->thread == thread && (lasting_too || !record->lasting)))
            strike(engine, record, record->stream);
    }
    transfer_leave(engine, scope);
}

void aimdo_transfer_abandon_operation(aimdo_device *device) {
    abandon(device->transfer, aimdo_thread_number(), false, NULL);
}

void aimdo_transfer_abandon_thread(aimdo_device *device, uint64_t thread) {
    abandon(device->transfer, thread, true, NULL);
}

void lease_abandon_set(aimdo_weights *set) { abandon(set->transfer, 0, true, set); }
