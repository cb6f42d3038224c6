/* The simulator's table, its capacity and its injected failures. */
#include <stdio.h>
#include <string.h>

#include "pressure.h"
#include "sim.h"

#define GRANULARITY_BYTES (2U << 20U)

os_mutex sim_lock;
aimdo_sim_info sim;

static struct {
    char call[32];
    uint64_t skipped, count;
    int code;
} failure;
static bool capturing;
static _Thread_local int depth;

int sim_begin(const char *call) {
    os_lock(&sim_lock);
    if (depth == 0) sim_violation();
    if (!failure.count || (failure.call[0] && strcmp(failure.call, call) != 0)) return DRIVER_OK;
    if (failure.skipped) {
        failure.skipped--;
        return DRIVER_OK;
    }
    failure.count--;
    sim.injected_failures++;
    return sim_end(failure.code);
}

int sim_end(int code) {
    os_unlock(&sim_lock);
    return code;
}

int sim_violation(void) {
    sim.violations++;
    return SIM_INVALID_VALUE;
}

void aimdo_sim_fail(const char *call, uint64_t skipped, uint64_t count, int code) {
    os_lock(&sim_lock);
    (void)snprintf(failure.call, sizeof failure.call, "%s", call);
    failure.skipped = skipped;
    failure.count = count;
    failure.code = code;
    os_unlock(&sim_lock);
}

void aimdo_sim_set_capacity(uint64_t bytes) {
    os_lock(&sim_lock);
    sim.capacity_bytes = bytes;
    os_unlock(&sim_lock);
}

void aimdo_sim_describe(aimdo_sim_info *info) {
    os_lock(&sim_lock);
    *info = sim;
    os_unlock(&sim_lock);
}

int aimdo_sim_allocate_unseen(uint64_t bytes) {
    os_lock(&sim_lock);
    if (bytes > sim.capacity_bytes - sim.used_bytes) return sim_end(DRIVER_OUT_OF_MEMORY);
    sim.used_bytes += bytes;
    return sim_end(DRIVER_OK);
}

static int attempt(void *bytes) { return aimdo_sim_allocate_unseen(*(uint64_t *)bytes); }

int aimdo_sim_allocate(uint64_t bytes) {
    return pressure_allocate(&(allocation){0, bytes, bytes, true, attempt, &bytes});
}

void aimdo_sim_free(uint64_t bytes) {
    os_lock(&sim_lock);
    sim.used_bytes -= bytes;
    os_unlock(&sim_lock);
}

void aimdo_sim_set_capturing(int now_capturing) {
    if (now_capturing) pressure_capture_begins();
    os_lock(&sim_lock);
    capturing = now_capturing != 0;
    os_unlock(&sim_lock);
    if (!now_capturing) pressure_capture_ends();
}

static bool is_capturing(void *stream) {
    (void)stream;
    os_lock(&sim_lock);
    return sim_end(capturing) != 0;
}

static int open_device(driver_device *device) {
    os_lock(&sim_lock);
    device->total_bytes = sim.capacity_bytes;
    device->granularity_bytes = GRANULARITY_BYTES;
    return sim_end(device->ordinal == 0 ? DRIVER_OK : SIM_NO_SUCH_DEVICE);
}

static const char *describe(int code) {
    return code == DRIVER_OUT_OF_MEMORY ? "out of memory" : "simulated failure";
}

/* aimdo_sim_allocate() is the one hook, and it is always in place. */
static int install_hooks(void) { return 1; }

static void enter(const driver_device *device, driver_scope *scope) {
    (void)device;
    scope->saved[0] = depth++;
}

static void leave(const driver_device *device, const driver_scope *scope) {
    (void)device;
    depth = scope->saved[0];
}

static int free_bytes(const driver_device *device, uint64_t *bytes) {
    (void)device;
    int code = sim_begin("free_bytes");
    if (code) return code;
    *bytes = sim.capacity_bytes - sim.used_bytes;
    return sim_end(DRIVER_OK);
}

const driver_table driver = {
    .open = open_device,
    .describe = describe,
    .install_hooks = install_hooks,
    .enter = enter,
    .leave = leave,
    .free_bytes = free_bytes,
    .synchronize = sim_synchronize,
    .reserve = sim_reserve,
    .unreserve = sim_unreserve,
    .create_page = sim_create_page,
    .release_page = sim_release_page,
    .map_page = sim_map_page,
    .unmap_page = sim_unmap_page,
    .enable_page = sim_enable_page,
    .lock_host = sim_lock_host,
    .unlock_host = sim_unlock_host,
    .allocate_locked = sim_allocate_locked,
    .free_locked = sim_free_locked,
    .create_stream = sim_create_stream,
    .wait_for_stream = sim_wait_for_stream,
    .is_capturing = is_capturing,
    .upload = sim_upload,
    .create_event = sim_create_event,
    .destroy_event = sim_destroy_event,
    .record_event = sim_record_event,
    .query_event = sim_query_event,
    .wait_for_event = sim_wait_for_event,
    .order_after_event = sim_order_after_event,
    .elapsed_ms = sim_elapsed_ms,
};
