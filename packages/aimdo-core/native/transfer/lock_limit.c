#include "transfer/lock_limit.h"

#define FRESH_NS 100000000U
/* Enough for a DataLoader's batches in flight. */
#define MAX_SHARE_BYTES (1ULL << 30U)

uint64_t lock_limit_share_of(uint64_t total_bytes) {
    return least(total_bytes / 2, MAX_SHARE_BYTES);
}

uint64_t lock_limit_held_bytes(const transfer *engine) {
    return engine->locked_bytes + engine->uploads.staging_bytes +
           engine->device->spill.locked_bytes;
}

uint64_t lock_limit_set_aside_bytes(const transfer *engine) {
    return engine->uploads.planned_bytes + engine->device->spill.locked_bytes;
}

/* Windows charges page-locking to the GPU's budget of shared memory. An integrated GPU has none. */
static uint64_t read_system_limit(const transfer *engine) {
    os_budget shared;
    if (!os_adapter_budget(&engine->device->adapter, OS_SHARED_MEMORY, &shared) ||
        !shared.allowed_bytes)
        return UINT64_MAX;
    uint64_t held = lock_limit_held_bytes(engine);
    uint64_t share = lock_limit_share_of(shared.allowed_bytes);
    uint64_t others = shared.used_bytes - least(shared.used_bytes, held);
    uint64_t most = shared.allowed_bytes - least(shared.allowed_bytes, others + share);
    /* Or each batch that torch pinned would unlock a weight. */
    return most < held && held - most < share / 2 ? held : most;
}

static void measure(transfer *engine) {
    lock_limits *limits = &engine->lock_limits;
    if (os_now_ns() - limits->measured_at_ns <= FRESH_NS) return;
    limits->ram_left_bytes = ram_room_in_system(RAM_COPY);
    limits->ram_left_for_program_bytes = ram_room_in_system(RAM_PROGRAMS);
    limits->system_bytes = read_system_limit(engine);
    limits->measured_at_ns = os_now_ns();
}

uint64_t lock_limit_of_driver(transfer *engine) {
    const lock_limits *limits = &engine->lock_limits;
    uint64_t most = limits->refused ? limits->ceiling_bytes : UINT64_MAX;
    if (!engine->device->adapter.handle) return most;
    measure(engine);
    return least(most, limits->system_bytes);
}

uint64_t aimdo_driver_lock_limit_bytes(aimdo_device *device) {
    os_lock(&device->transfer->lock);
    uint64_t bytes = lock_limit_of_driver(device->transfer);
    os_unlock(&device->transfer->lock);
    return bytes;
}

bool lock_limit_has_room(transfer *engine, ram_kind kind, uint64_t bytes) {
    lock_limits *limits = &engine->lock_limits;
    uint64_t total = engine->locked_bytes + lock_limit_set_aside_bytes(engine) + bytes;
    if (total > limits->setting_bytes || (int64_t)bytes > ram_room_under_limit(kind)) return false;
    if (total > lock_limit_of_driver(engine)) {
        device_notice(engine->device, AIMDO_NOTICE_LOCK_LIMIT);
        return false;
    }
    measure(engine);
    int64_t *left =
        kind == RAM_PROGRAMS ? &limits->ram_left_for_program_bytes : &limits->ram_left_bytes;
    bool enough = *left >= (int64_t)bytes;
    if (enough)
        *left -= (int64_t)bytes;
    else
        device_notice(engine->device, AIMDO_NOTICE_RAM_SHORT);
    return enough;
}

void lock_limit_note_refusal(transfer *engine) {
    uint64_t held = lock_limit_held_bytes(engine);
    engine->lock_limits.refused = true;
    engine->lock_limits.ceiling_bytes = held - lock_limit_share_of(held);
    device_notice(engine->device, AIMDO_NOTICE_LOCK_LIMIT);
}

void lock_limit_forget_refusal(transfer *engine) {
    engine->lock_limits.refused = false;
    engine->lock_limits.proven_bytes = engine->lock_limits.measured_at_ns = 0;
}
