#include "residency/measure.h"

#include "device/graph_memory.h"
#include "residency/neighbours.h"
#include "residency/recovery.h"

/* On integrated GPUs, this share of RAM is left to the system on top of the headroom. */
#define SYSTEM_RAM_SHARE 16
#define MIN_SYSTEM_RAM_BYTES (2ULL << 30U)
#define MAX_SYSTEM_RAM_BYTES (8ULL << 30U)
/* This close to the system's budget, something may be paged out. */
#define BUDGET_PER_PAGING_SLACK 64
#define MAX_PAGING_SLACK_BYTES (128ULL << 20U)

void measure_charge(aimdo_device *device, int64_t mapped_bytes) {
    device->budget.held_bytes += (uint64_t)mapped_bytes;
    device->budget.free_bytes -= mapped_bytes;
    neighbours_note_held(device);
    if (mapped_bytes > 0) recovery_observe(device, 0);
}

/* An integrated GPU has what is left of its carve-out, and then competes with the system. */
static int64_t room_in_ram(const aimdo_device *device, uint64_t reported_bytes) {
    uint64_t total = device->hardware.total_bytes;
    uint64_t carved = device->adapter.dedicated_bytes;
    if (carved >= total) return INT64_MAX;
    uint64_t kept = least(device->ram_bytes / SYSTEM_RAM_SHARE, MAX_SYSTEM_RAM_BYTES);
    if (kept < MIN_SYSTEM_RAM_BYTES) kept = least(MIN_SYSTEM_RAM_BYTES, device->ram_bytes / 4);
    int64_t ram = (int64_t)os_available_ram_bytes() - (int64_t)kept;
    int64_t carved_left = (int64_t)carved - (int64_t)(total - reported_bytes);
    /* While all of it is in the carve-out, evicting would give the system nothing. */
    return carved_left > 0 ? carved_left + (ram > 0 ? ram : 0) : ram;
}

/* The system's usage stops at its budget, because it leaves out what it has paged out. There our
 * own count tells how far over we are. */
static int64_t room_in_system_budget(aimdo_device *device) {
    os_budget system;
    if (!os_adapter_budget(&device->adapter, OS_LOCAL_MEMORY, &system)) return INT64_MAX;
    budget *ours = &device->budget;
    uint64_t slack = least(system.allowed_bytes / BUDGET_PER_PAGING_SLACK, MAX_PAGING_SLACK_BYTES);
    uint64_t others = system.used_bytes - least(system.used_bytes, ours->held_bytes);
    if (system.used_bytes + slack < system.allowed_bytes || others > ours->others_bytes)
        ours->others_bytes = others;
    return (int64_t)system.allowed_bytes - (int64_t)(ours->held_bytes + ours->others_bytes);
}

static int64_t read_free_bytes(const aimdo_device *device) {
    uint64_t reported = 0;
    int code;
    RETRY(code, driver.free_bytes(&device->hardware, &reported));
    if (code != DRIVER_OK) return check_driver(code, "read free device memory");
    /* Integrated GPUs have reported more than their total. */
    return (int64_t)least(reported, device->hardware.total_bytes);
}

int64_t aimdo_device_free_bytes(aimdo_device *device) {
    driver_scope scope = device_begin_resize(device);
    int64_t result = read_free_bytes(device);
    device_end_resize(device, scope);
    return result;
}

int measure_budget(aimdo_device *device) {
    int64_t free_bytes = read_free_bytes(device);
    if (free_bytes < 0) return (int)free_bytes;
    if (device->hardware.integrated)
        free_bytes = lesser(free_bytes, room_in_ram(device, (uint64_t)free_bytes));
    free_bytes = lesser(free_bytes, room_in_system_budget(device));
    os_lock(&device->state);
    device->budget.free_bytes = free_bytes - (int64_t)graph_memory_owed_bytes(device);
    device->budget.measured_at_ns = os_now_ns();
    device->budget.claimed_bytes = neighbours_consult(device);
    recovery_observe(device, 0);
    os_unlock(&device->state);
    return AIMDO_OK;
}

void measure_afresh(aimdo_device *device) {
    driver_scope scope = device_begin_resize(device);
    measure_budget(device);
    device_end_resize(device, scope);
}

uint64_t aimdo_device_spare_bytes(aimdo_device *device) {
    measure_afresh(device);
    os_lock(&device->state);
    uint64_t spare = budget_growth_bytes(&device->budget, 0);
    os_unlock(&device->state);
    return spare;
}

bool measure_await_room(aimdo_device *device, uint64_t size) {
    budget *ours = &device->budget;
    if (!neighbours_joined(device) || measure_budget(device) != AIMDO_OK) return false;
    /* The driver has refused, so the figures are too high. */
    int64_t more = ours->free_bytes + (int64_t)(size / 8) + 1;
    int64_t wanted = more > (int64_t)size ? more : (int64_t)size;
    if (ours->free_bytes + (int64_t)neighbours_held_bytes(device) < wanted) return false;
    ours->awaited_bytes = (uint64_t)wanted;
    for (uint64_t began = os_now_ns(); os_now_ns() - began < NEIGHBOURS_PATIENCE_NS;) {
        measure_budget(device);
        if (ours->free_bytes >= wanted) break;
        os_sleep_ns(NEIGHBOURS_NAP_NS);
    }
    ours->awaited_bytes = 0;
    measure_budget(device);
    return ours->free_bytes >= wanted;
}
