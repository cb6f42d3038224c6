#include "budget.h"

#include "device.h"
#include "recovery.h"

/* A measurement takes about 15 us, so this keeps polling under 1% of a burst of faults. */
#define FRESH_NS 2000000U
#define GROWTH_MARGIN_PER_HEADROOM 8
/* On integrated GPUs, this share of RAM is left to the system on top of the headroom. */
#define SYSTEM_RAM_SHARE 16

int64_t budget_under_limit_bytes(const budget *budget) {
    return (int64_t)least(budget->limit_bytes, INT64_MAX) - (int64_t)budget->held_bytes;
}

int64_t budget_spare_bytes(const budget *budget, uint64_t foreign_bytes) {
    int64_t unused = budget->free_bytes - (int64_t)(budget->headroom_bytes + foreign_bytes);
    int64_t allowed = budget_under_limit_bytes(budget);
    return unused < allowed ? unused : allowed;
}

uint64_t budget_growth_bytes(const budget *budget, uint64_t foreign_bytes) {
    uint64_t margin = budget->headroom_bytes / GROWTH_MARGIN_PER_HEADROOM;
    int64_t spare = budget_spare_bytes(budget, foreign_bytes + margin);
    return spare > 0 ? (uint64_t)spare : 0;
}

bool budget_is_stale(const budget *budget) {
    return os_now_ns() - budget->measured_at_ns > FRESH_NS;
}

void budget_charge(aimdo_device *device, int64_t mapped_bytes) {
    device->budget.held_bytes += (uint64_t)mapped_bytes;
    device->budget.free_bytes -= mapped_bytes;
    if (mapped_bytes > 0) recovery_observe(device, 0);
}

int budget_measure(aimdo_device *device) {
    uint64_t reported = 0;
    int code;
    RETRY(code, driver.free_bytes(&device->hardware, &reported));
    if (code != DRIVER_OK) return check_driver(code, "read free device memory");

    int64_t free_bytes = (int64_t)least(reported, device->hardware.total_bytes);
    if (device->hardware.integrated) {
        int64_t ram =
            (int64_t)os_available_ram_bytes() - (int64_t)(device->ram_bytes / SYSTEM_RAM_SHARE);
        if (ram < free_bytes) free_bytes = ram;
    }
    os_lock(&device->state);
    device->budget.free_bytes = free_bytes;
    device->budget.measured_at_ns = os_now_ns();
    recovery_observe(device, 0);
    os_unlock(&device->state);
    return AIMDO_OK;
}

void budget_refresh(aimdo_device *device) {
    driver_scope scope = device_begin_resize(device);
    budget_measure(device);
    device_end_resize(device, scope);
}
