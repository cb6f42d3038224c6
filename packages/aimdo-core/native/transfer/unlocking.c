#include "transfer/unlocking.h"

#include "transfer/lock_limit.h"
#include "transfer/locked_block.h"
#include "transfer/locked_copy.h"
#include "transfer/pagelock.h"

int unlock_weight(aimdo_weight *weight) {
    int status = pagelock_release(weight);
    return status == AIMDO_OK ? locked_copy_release(weight) : status;
}

/* `bytes` includes what is set aside. */
static int unlock_down_to(transfer *engine, uint64_t bytes, unsigned most_graph_reads) {
    bytes -= least(bytes, lock_limit_set_aside_bytes(engine));
    int status = AIMDO_OK;
    for (aimdo_weights *set = engine->sets; set; set = set->next) {
        for (uint64_t i = 0; i < set->count && engine->locked_bytes > bytes && !status; i++) {
            if (set->weights[i]->graph_reads <= most_graph_reads)
                status = unlock_weight(set->weights[i]);
        }
    }
    return status;
}

int unlock_to_setting(transfer *engine) {
    int status = unlock_down_to(engine, engine->lock_limits.setting_bytes, 0);
    return status ? status : unlock_down_to(engine, engine->lock_limits.setting_bytes, UINT32_MAX);
}

int unlock_excess(transfer *engine) {
    if (engine->recorder.graph || aimdo_capture_active()) return AIMDO_OK;
    return unlock_down_to(engine, lock_limit_of_driver(engine), 0);
}

static uint64_t own_bytes(const aimdo_weight *weight) {
    return weight->copy.copy_bytes + (weight->host.file ? weight->locked.size : 0);
}

int unlock_for_ram(transfer *engine, int64_t bytes) {
    if (engine->recorder.graph || aimdo_capture_active()) return AIMDO_OK;
    int status = AIMDO_OK;
    for (aimdo_weights *set = engine->sets; set; set = set->next) {
        for (uint64_t i = 0; i < set->count && bytes > 0 && status == AIMDO_OK; i++) {
            aimdo_weight *weight = set->weights[i];
            uint64_t before = own_bytes(weight);
            if (before && !weight->graph_reads) status = unlock_weight(weight);
            bytes -= (int64_t)(before - own_bytes(weight));
        }
    }
    return status;
}

int aimdo_ram_unlock_weights(aimdo_device *device, uint64_t bytes) {
    driver_scope scope = transfer_enter(device->transfer);
    int status = unlock_for_ram(device->transfer, (int64_t)least(bytes, INT64_MAX));
    device->transfer->lock_limits.measured_at_ns = 0; /* or they might be locked again at once */
    transfer_leave(device->transfer, scope);
    return status;
}

int aimdo_spill_make_lockable(aimdo_device *device, uint64_t size) {
    transfer *engine = device->transfer;
    driver_scope scope = transfer_enter(engine);
    uint64_t most = least(engine->lock_limits.setting_bytes, lock_limit_of_driver(engine));
    int status = unlock_down_to(engine, most - least(most, size), 0);
    int64_t lacking = (int64_t)least(size, device->ram_bytes) - ram_room(RAM_NEEDED);
    if (status == AIMDO_OK) status = unlock_for_ram(engine, lacking);
    transfer_leave(engine, scope);
    if (lacking > 0) ram_await_room(size);
    return status;
}

/* WSL has a low limit and no budget that tells of it. Weights that fit just below it would meet no
 * refusal, and torch would. */
static void try_share(transfer *engine) {
    lock_limits *limits = &engine->lock_limits;
    const os_adapter *adapter = &engine->device->adapter;
    if (!adapter->is_paged || adapter->handle || limits->refused ||
        engine->locked_bytes <= limits->proven_bytes)
        return;
    uint64_t share = lock_limit_share_of(lock_limit_held_bytes(engine));
    limits->proven_bytes = engine->locked_bytes + (share / 4);
    if (os_available_ram_bytes() > 2 * share) locked_block_try(engine, share);
}

static bool needs_no_lock(const aimdo_weight *weight) {
    return (weight->locked.size || weight->copy.address) && !weight->graph_reads &&
           weight_is_resident(weight);
}

int unlock_unneeded(aimdo_weights *set) {
    int status = AIMDO_OK;
    for (uint64_t i = 0; i < set->count && set->locked_bytes && status == AIMDO_OK; i++) {
        aimdo_weight *weight = set->weights[i];
        if (needs_no_lock(weight))
            status = unlock_weight(weight);
        else if (!weight->embedding && locked_copy_is_unread(weight))
            status = locked_copy_release(weight);
    }
    if (status != AIMDO_OK) return status;
    try_share(set->transfer);
    return unlock_excess(set->transfer);
}

int unlock_unread_copies(transfer *engine) {
    int status = AIMDO_OK;
    for (aimdo_weights *set = engine->sets; set; set = set->next) {
        for (uint64_t i = 0; i < set->count && status == AIMDO_OK; i++) {
            if (locked_copy_is_unread(set->weights[i]))
                status = locked_copy_release(set->weights[i]);
        }
    }
    return status;
}
