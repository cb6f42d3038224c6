/* Leases on a device where nothing streams, which need neither the driver nor the forecast. */
#include "device/hazard.h"
#include "residency/fault.h"
#include "transfer/lease_table.h"

/* A model that streams at all uploads something within so many passes. */
#define PASSES_TO_REST 2

static bool is_at_rest(const transfer *engine, const aimdo_weights *set) {
    return engine->leases_granted - engine->granted_at_upload >= PASSES_TO_REST * set->count;
}

static aimdo_range home_of(const aimdo_weight *weight) {
    return (aimdo_range){weight->set->vbar, weight->offset, weight->size};
}

static bool may_skip_the_driver(const transfer *engine, const aimdo_weight *weight) {
    return is_at_rest(engine, weight->set) && !weight->closed && !weight->home.in_flight &&
           weight->set->vbar->reserved && !aimdo_capture_active();
}

static int64_t pin(transfer *engine, aimdo_weight *weight) {
    aimdo_weights *set = weight->set;
    if (!may_skip_the_driver(engine, weight) || engine->lease_count == engine->lease_capacity)
        return 0;
    aimdo_range home = home_of(weight);
    if (!vbar_pin_intact(&home, weight->home.signature)) return 0;
    uint64_t address = set->vbar->address + weight->offset;
    lease_add(engine, (lease_record){weight, address, .ring = &engine->ring});
    engine->call_starting = engine->replayed_last = false;
    return (int64_t)address;
}

int64_t aimdo_weight_pin(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    if (!os_try_lock(&engine->lock)) return 0;
    int64_t address = pin(engine, weight);
    os_unlock(&engine->lock);
    return address;
}

/* The ticket comes first: whatever takes the weight away after it has been seen voids that. */
static int64_t issue_ticket(const transfer *engine, const aimdo_weight *weight, uint64_t address) {
    if (!may_skip_the_driver(engine, weight) || !lease_is_at_home(weight, address)) return 0;
    uint64_t ticket = hazard_issue_ticket();
    aimdo_range home = home_of(weight);
    bool valid =
        !aimdo_capture_active() && !atomic_load(&engine->device->quiescent) &&
        atomic_load(&engine->device->hooks_trusted) &&
        vbar_peek(home.vbar, home.offset, home.size, weight->home.signature) == RANGE_INTACT;
    return valid ? (int64_t)ticket : 0;
}

int64_t aimdo_weight_ticket(aimdo_weight *weight, uint64_t address) {
    transfer *engine = weight->set->transfer;
    if (!os_try_lock(&engine->lock)) return 0;
    int64_t ticket = issue_ticket(engine, weight, address);
    os_unlock(&engine->lock);
    return ticket;
}

static bool unpin(transfer *engine, aimdo_weight *weight) {
    if ((engine->prefetch_blocked && !is_at_rest(engine, weight->set)) || engine->recorder.graph)
        return false;
    lease_record *record =
        lease_find_own(engine, weight, weight->set->vbar->address + weight->offset);
    aimdo_range home = home_of(weight);
    if (!record || record->writes || !aimdo_range_unpin(&home)) return false;
    lease_remove(engine, record);
    return true;
}

int aimdo_weight_unpin(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    if (!os_try_lock(&engine->lock)) return 0;
    bool done = unpin(engine, weight);
    os_unlock(&engine->lock);
    return done;
}
