/* The simulator's driver table. The other files know nothing of the core, so that the tests can put
 * a vendor's interface in this one's place. */
#include <string.h>

#include "allocator/pressure.h"
#include "device/device.h"
#include "sim.h"

#define NAME "the simulator, in host memory"
#define GRANULARITY_BYTES (2U << 20U)

static bool capturing;

static int attempt(void *bytes) { return aimdo_sim_allocate_unseen(*(uint64_t *)bytes); }

int aimdo_sim_allocate(uint64_t bytes) {
    return pressure_allocate(
        &(allocation){0, bytes, bytes, true, attempt, &bytes, .address = NULL});
}

void aimdo_sim_provoke(int ordinal) {
    pressure_allocate(&(allocation){ordinal, 0, 0, true, attempt, &(uint64_t){0}, .address = NULL});
}

static bool has_no_pool(int ordinal, uint64_t *reserved_bytes, uint64_t *used_bytes) {
    (void)ordinal;
    *reserved_bytes = *used_bytes = 0;
    return false;
}

int aimdo_sim_malloc(uint64_t *address, uint64_t bytes, int ordered, void *stream) {
    *address = sim_token_for(bytes);
    allocation request = {0, bytes, bytes, true, attempt, &bytes, .address = address};
    return ordered ? pressure_allocate_pooled(request, stream, has_no_pool)
                   : pressure_allocate(&request);
}

int aimdo_sim_free_address(uint64_t address, int ordered, void *stream) {
    if (pressure_takes_free(address, ordered ? stream : NULL)) return DRIVER_OK;
    aimdo_sim_free(sim_size_of_token(address));
    return sim_size_of_token(address) ? DRIVER_OK : SIM_INVALID_VALUE;
}

void aimdo_sim_set_capturing(int now_capturing) {
    if (now_capturing) device_capture_begins();
    os_lock(&sim_lock);
    capturing = now_capturing != 0;
    os_unlock(&sim_lock);
    if (!now_capturing) device_capture_ends();
}

static bool is_capturing(void *stream) {
    (void)stream;
    os_lock(&sim_lock);
    return sim_end(capturing) != 0;
}

static int open_device(driver_device *device) {
    os_lock(&sim_lock);
    device->total_bytes = device->ordinal ? sim.second_capacity_bytes : sim.capacity_bytes;
    device->virtual_memory = true;
    device->granularity_bytes = GRANULARITY_BYTES;
    device->free_source = "the simulator";
    device->compute_only = device->locks_read_only = true;
    memcpy(device->name, NAME, sizeof NAME);
    return sim_end(device->ordinal <= (sim.second_capacity_bytes > 0) ? DRIVER_OK
                                                                      : SIM_NO_SUCH_DEVICE);
}

static const char *describe(int code) {
    return code == DRIVER_OUT_OF_MEMORY ? "out of memory" : "simulated failure";
}

/* aimdo_sim_allocate() and its kin are the hooks, and they are always in place. */
static int install_hooks(void) { return 1; }

static void enter(const driver_device *device, driver_scope *scope) {
    scope->saved[0] = sim_entered;
    scope->saved[1] = (int)sim_card;
    sim_entered = true;
    sim_card = (unsigned)device->ordinal;
}

static void leave(const driver_device *device, const driver_scope *scope) {
    (void)device;
    sim_entered = scope->saved[0] != 0;
    sim_card = (unsigned)scope->saved[1];
}

static int free_bytes(const driver_device *device, uint64_t *bytes) {
    (void)device;
    int code = sim_begin("free_bytes");
    if (code) return code;
    *bytes = sim_free_bytes(sim_card);
    return sim_end(DRIVER_OK);
}

static int free_allocation(uint64_t address) { return sim_free(address, &(uint64_t){0}); }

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
    .allocate = sim_allocate,
    .free = free_allocation,
    .lock_host = sim_lock_host,
    .unlock_host = sim_unlock_host,
    .allocate_locked = sim_allocate_locked,
    .free_locked = sim_free_locked,
    .locate_locked = sim_locate_locked,
    .lock_read_only = sim_lock_read_only,
    .create_stream = sim_create_stream,
    .wait_for_stream = sim_wait_for_stream,
    .is_capturing = is_capturing,
    .upload = sim_upload,
    .download = sim_download,
    .create_event = sim_create_event,
    .destroy_event = sim_destroy_event,
    .record_event = sim_record_event,
    .query_event = sim_query_event,
    .wait_for_event = sim_wait_for_event,
    .order_after_event = sim_order_after_event,
    .elapsed_ms = sim_elapsed_ms,
};
