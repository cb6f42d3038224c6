/* Gets a weight onto the device for one use, and prefetches the ones after it.
 *
 * In order of preference, a weight is read from its home in the VBAR, from the ring, or from its
 * home backed by force. The last serves what the ring cannot hold, at the price of a fence. */
#include <stdlib.h>

#include "residency/fault.h"
#include "residency/vbar.h"
#include "transfer/home.h"
#include "transfer/lease_table.h"
#include "transfer/locked_copy.h"
#include "transfer/map_ahead.h"
#include "transfer/recording.h"
#include "transfer/written.h"

/* A call starts with host work, and with a full ring the bus would sit that out. So only this part
 * of the ring is filled for the next call before it begins. */
#define RING_PER_NEXT_CALL 4

static void stream_into(aimdo_weight *weight, ring_slot *slot) {
    aimdo_vbar *vbar = weight->set->vbar;
    bool goes_home = weight->derived &&
                     vbar_peek(vbar, weight->offset, weight->size, 0) != RANGE_ABOVE_WATERMARK;
    if (!goes_home) weight_note_streaming(weight);
    weight_upload(weight, &slot->copy, weight->set->transfer->ring.vbar, slot->offset, 0,
                  weight->host.size);
}

/* Ahead of any lease. False if there is no room. */
static bool send_home(aimdo_weight *weight) {
    int64_t signature = aimdo_vbar_fault(weight->set->vbar, weight->offset, weight->size);
    if (signature <= 0) return false;
    home_fill(weight, signature);
    home_unpin(weight);
    return true;
}

/* False if it has to wait for room in the ring, for the workers, or to map. */
static bool prefetch_weight(transfer *engine, aimdo_weight *weight) {
    aimdo_vbar *vbar = weight->set->vbar;
    vbar_presence presence = vbar_peek(vbar, weight->offset, weight->size, weight->home.signature);
    if (presence == RANGE_INTACT || weight->dirty.is_dirty) return true;
    if (written_is_under_way(weight)) return false;
    if (weight->closed || forecast_rules_out(&engine->forecast, weight)) return true;
    /* Experts that are never routed to, and other dead weights, waste one ringful at most. */
    if (!weight->last_use && !weight->speculative &&
        weight->set->speculative_bytes >= engine->ring.planned_bytes)
        return false;
    if (presence == RANGE_MAY_STAY && !weight->derived) {
        if (home_awaits_fence(weight)) return true; /* a guess is not worth one */
        if (upload_is_backlogged(&engine->uploads) || map_would_wait(weight)) return false;
        if (send_home(weight)) return true;
    }
    if (ring_bytes_for(weight) > engine->ring.planned_bytes) return true;
    if (ring_expect_again(&engine->ring, weight)) return true;
    if (engine->past_call_end &&
        engine->next_call_bytes >= engine->ring.usable_bytes / RING_PER_NEXT_CALL)
        return false;
    ring_slot *slot = ring_claim(&engine->ring, weight);
    if (!slot) return false;
    engine->next_call_bytes += weight->host.size;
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
    os_lock(&device->state);
    device->faulted = true; /* its weights may all be read on tickets */
    os_unlock(&device->state);
    engine->call_starting = true;
    engine->forecast.count_at_call = engine->forecast.count;
    engine->past_call_end = false;
    if (!aimdo_capture_active() && !engine->replayed_last) prefetch(engine);
    transfer_leave(engine, scope);
}

/* False if there is no room. */
static bool preload_weight(aimdo_weight *weight) {
    bool was_speculative = weight->speculative;
    weight->speculative = true; /* so that it does not count as speculation */
    bool had_room = send_home(weight);
    weight->speculative = was_speculative;
    return had_room;
}

int aimdo_weights_preload(aimdo_weights *set, uint64_t end) {
    driver_scope scope = transfer_enter(set->transfer);
    bool backlogged = false;
    for (uint64_t i = 0; i < set->count && !backlogged && !aimdo_capture_active(); i++) {
        aimdo_weight *weight = set->weights[i];
        bool is_due = !weight->uploaded && !weight->closed && !weight->on_demand &&
                      !weight->derived && weight->offset + weight->size <= end &&
                      !home_awaits_fence(weight);
        if (!is_due) continue;
        /* Without workers, the upload itself would keep every lease waiting. */
        if (!set->transfer->uploads.worker_count) {
            backlogged = !set->transfer->uploads.staging_refused;
            break;
        }
        backlogged = upload_is_backlogged(&set->transfer->uploads) || map_would_wait(weight);
        if (!backlogged && !preload_weight(weight)) break;
    }
    transfer_leave(set->transfer, scope);
    return backlogged;
}

static void note_use(transfer *engine, aimdo_weight *weight) {
    if (weight->speculative) weight->set->speculative_bytes -= weight->host.size;
    weight->speculative = false;
    weight->repeats = forecast_is_repeat(&engine->forecast, weight);
    if (!forecast_observe(&engine->forecast, weight))
        transfer_restart_prefetch(engine);
    else if (engine->prepared)
        engine->prepared--;
    if (engine->call_starting) weight->opens_call = true;
    if (weight->opens_call) engine->past_call_end = false;
    engine->call_starting = engine->replayed_last = false;
}

static ring_slot *lease_slot(transfer *engine, aimdo_weight *weight, void *stream) {
    ring *ring = &engine->ring;
    ring_slot *slot = ring_find(ring, weight);
    if (slot && ring_lease(ring, slot, stream)) return slot;

    if (ring_bytes_for(weight) > ring->planned_bytes) return NULL;
    transfer_restart_prefetch(engine);
    slot = ring_map(ring, ring_bytes_for(weight)) ? ring_claim_now(ring, weight) : NULL;
    if (!slot) return NULL;
    /* The claim's pin keeps the slot intact, so this cannot fail. */
    ring_lease(ring, slot, stream);
    stream_into(weight, slot);
    return slot;
}

static int prepare_lease(const aimdo_weight *weight, bool captured) {
    transfer *engine = weight->set->transfer;
    if (weight->closed) return fail(AIMDO_CLOSED, "the weight has been moved");
    if (captured && !engine->recorder.graph)
        return fail(AIMDO_CAPTURING, "an offloaded weight has no fixed address for a graph, "
                                     "unless a torch.cuda.CUDAGraph captures it");
    if (engine->lease_count < engine->lease_capacity) return AIMDO_OK;
    uint64_t capacity = 2 * (engine->lease_capacity + 1);
    lease_record *larger = realloc(engine->leases, capacity * sizeof *larger);
    if (!larger) return fail(AIMDO_EXHAUSTED, "no host memory for a lease");
    engine->leases = larger;
    engine->lease_capacity = capacity;
    return AIMDO_OK;
}

/* Only a weight's last repeat counts as resent. An earlier one is where a training step turns
 * round, and there a larger ring saves less than it costs. */
static void count_repeat(aimdo_weight *weight, const ring_slot *slot) {
    aimdo_weights *set = weight->set;
    bool repeats = slot && weight->repeats;
    if (repeats) set->repeated_bytes += weight->host.size;
    if (repeats && weight->resent) set->resent_bytes -= weight->host.size;
    weight->resent = repeats && !slot->was_read;
    if (weight->resent) set->resent_bytes += weight->host.size;
}

static int64_t pin_derived(transfer *engine, aimdo_weight *weight, void *stream,
                           lease_route route) {
    int64_t signature = aimdo_vbar_fault(weight->set->vbar, weight->offset, weight->size);
    if (signature == 0 && route == ROUTE_HOME) signature = home_force(weight);
    if (signature <= 0) return signature;
    /* Another thread may be filling it. */
    bool is_taken = signature != weight->home.signature && lease_is_held(weight);
    int status = is_taken ? AIMDO_OK : home_fill(weight, signature);
    if (status == AIMDO_OK && signature == weight->home.signature) {
        prefetch(engine);
        status = weight_await(weight, &weight->home, stream);
    }
    if (status == AIMDO_OK && !is_taken)
        return (int64_t)vbar_address_of(weight->set->vbar, weight->offset);
    home_unpin(weight);
    return status;
}

/* Returns its signature, or 0 once the host has its bytes and it has no room. */
static int64_t pin_home(aimdo_weight *weight) {
    aimdo_vbar *vbar = weight->set->vbar;
    int64_t signature = written_pin_if_dirty(weight);
    if (!signature) signature = written_bring_back(weight);
    return signature ? signature : aimdo_vbar_fault(vbar, weight->offset, weight->size);
}

/* Returns the address of a pinned copy, or 0 if there is no room. */
static int64_t pin_copy(transfer *engine, aimdo_weight *weight, void *stream, lease_route route) {
    aimdo_weights *set = weight->set;
    bool has_home = route != ROUTE_STORED;
    if (weight->derived && has_home) return pin_derived(engine, weight, stream, route);
    int64_t signature = has_home ? pin_home(weight) : written_bring_back(weight);
    ring_slot *slot =
        signature == 0 && route != ROUTE_HOME ? lease_slot(engine, weight, stream) : NULL;
    count_repeat(weight, slot);
    if (signature == 0 && !slot && has_home) {
        signature = home_force(weight);
    } else if (signature > 0 && signature != weight->home.signature) {
        /* The watermark has risen over it, and the ring may hold it in vain. */
        transfer_restart_prefetch(engine);
    }
    if (signature <= 0 && !slot) return signature;
    int status = slot ? AIMDO_OK : home_fill(weight, signature);
    if (status != AIMDO_OK) {
        home_unpin(weight);
        return status;
    }

    prefetch(engine);
    uint64_t address = slot ? vbar_address_of(engine->ring.vbar, slot->offset)
                            : vbar_address_of(set->vbar, weight->offset);
    status = weight_await(weight, slot ? &slot->copy : &weight->home, stream);
    if (status == AIMDO_OK) return (int64_t)address;
    lease_unpin(&engine->ring, weight, address, stream);
    return status;
}

static int64_t pin_for_use(transfer *engine, aimdo_weight *weight, void *stream,
                           lease_route route) {
    if (route != ROUTE_STORED) note_use(engine, weight);
    int64_t address = pin_copy(engine, weight, stream, route);
    /* That may have been a prefetch, which failed for a reason that has since passed. */
    return address < 0 ? pin_copy(engine, weight, stream, route) : address;
}

static int64_t pin_rows(transfer *engine, aimdo_weight *weight, void *stream, lease_route route) {
    int64_t result = pin_home(weight);
    if (result > 0) {
        result = pin_for_use(engine, weight, stream, ROUTE_HOME);
        home_unpin(weight);
        return result;
    }
    if (result < 0 || route == ROUTE_ROWS_IF_CAPTURED) return result;
    if (weight->derived || !locked_copy_make_for_kernels(weight))
        return pin_for_use(engine, weight, stream, ROUTE_ANY);
    int status = locked_copy_fill(weight);
    return status == AIMDO_OK ? (int64_t)locked_copy_on_device(weight) : status;
}

static int64_t pin(aimdo_weight *weight, void *stream, lease_route route, bool captured) {
    if (!captured)
        return (route >= ROUTE_ROWS ? pin_rows : pin_for_use)(weight->set->transfer, weight, stream,
                                                              route);
    device_set_recording(true);
    int64_t address = recording_pin(weight, stream, route);
    device_set_recording(false);
    return address;
}

static int64_t acquire(aimdo_weight *weight, void *stream, lease_route route) {
    transfer *engine = weight->set->transfer;
    running_note_use();
    driver_scope scope = map_ahead(weight, transfer_enter(engine));
    bool captured = driver.is_capturing(stream);
    int64_t result = prepare_lease(weight, captured);
    if (result == AIMDO_OK) result = pin(weight, stream, route, captured);
    ring *ring = captured ? &engine->recorder.ring : &engine->ring;
    if (result > 0)
        lease_add(engine, (lease_record){weight, (uint64_t)result, .stream = stream, .ring = ring,
                                         .lasting = route == ROUTE_HOME});
    transfer_leave(engine, scope);
    return result;
}

int64_t aimdo_weight_acquire(aimdo_weight *weight, void *stream) {
    return acquire(weight, stream, ROUTE_ANY);
}

int64_t aimdo_weight_acquire_at_home(aimdo_weight *weight, void *stream) {
    return acquire(weight, stream, ROUTE_HOME);
}

int64_t aimdo_weight_acquire_rows(aimdo_weight *weight, void *stream) {
    return acquire(weight, stream, ROUTE_ROWS);
}

int64_t aimdo_weight_acquire_if_room(aimdo_weight *weight, void *stream) {
    return acquire(weight, stream, ROUTE_ROWS_IF_CAPTURED);
}

int64_t aimdo_weight_acquire_stored(aimdo_weight *weight, void *stream) {
    return acquire(weight, stream, ROUTE_STORED);
}

int aimdo_weight_release(aimdo_weight *weight, uint64_t address, void *stream) {
    transfer *engine = weight->set->transfer;
    os_lock(&engine->lock);
    lease_record *record = lease_find_own(engine, weight, address);
    /* A model that fits then makes no driver call here. */
    bool idle = lease_is_at_home(weight, address) && !engine->prefetch_blocked &&
                !(record && record->writes);
    driver_scope scope;
    if (!idle) driver.enter(&engine->device->hardware, &scope);
    int status = record ? lease_end(engine, record, stream)
                        : fail(AIMDO_MISUSE, "that address is not leased");
    if (status == AIMDO_OK && !idle && !engine->recorder.graph) prefetch(engine);
    if (!idle) driver.leave(&engine->device->hardware, &scope);
    os_unlock(&engine->lock);
    return status;
}
