/* Opens a device and applies its settings, which reach into several layers. */
#include <stdlib.h>

#include "device/probe.h"
#include "residency/evict.h"
#include "residency/measure.h"
#include "residency/recovery.h"
#include "transfer/lock_limit.h"
#include "transfer/transfer.h"
#include "transfer/unlocking.h"

#define MIN_PAGE_BYTES (2U << 20U)

static atomic_bool virtual_memory_forgone;
static os_mutex opening;

void aimdo_forgo_virtual_memory(void) { virtual_memory_forgone = true; }

static int open_hardware(aimdo_device *device) {
    driver_device *hardware = &device->hardware;
    int code = driver.open(hardware);
    if (code != DRIVER_OK)
        return fail(AIMDO_UNAVAILABLE, "could not open device %d: %s (driver error %d)",
                    hardware->ordinal, driver.describe(code), code);
    if (hardware->granularity_bytes < MIN_PAGE_BYTES) hardware->granularity_bytes = MIN_PAGE_BYTES;
    atomic_store(&device->settle_ns, hardware->settle_ns);
    if (!hardware->compute_only) os_adapter_find(&hardware->id, &device->adapter);
    if (hardware->skips_small_carve_out && device->adapter.dedicated_bytes < hardware->total_bytes)
        device->adapter.dedicated_bytes = 0;
    if (device->adapter.is_paged && !device->adapter.handle)
        device_notice(device, AIMDO_NOTICE_NO_SYSTEM_BUDGET);
    return AIMDO_OK;
}

static void choose_backing(aimdo_device *device) {
    bool *usable = &device->hardware.virtual_memory;
    unsigned defect = *usable ? device->hardware.defect : 0;
    *usable = *usable && !virtual_memory_forgone && !defect &&
              probe_virtual_memory(&device->hardware, device->transfer->uploads.stream);
    if (!*usable && !virtual_memory_forgone)
        device_notice(device, defect ? (aimdo_notice)defect : AIMDO_NOTICE_NO_VIRTUAL_MEMORY);
}

static int create_device(int ordinal) {
    aimdo_device *device = calloc(1, sizeof *device);
    if (!device) return fail(AIMDO_EXHAUSTED, "no host memory for a device context");
    device->hardware.ordinal = ordinal;
    device->ram_bytes = os_total_ram_bytes();
    device->budget.limit_bytes = device->budget.process_limit_bytes = UINT64_MAX;
    int status = open_hardware(device);
    if (status == AIMDO_OK) {
        driver_scope scope = device_begin_resize(device);
        status = measure_budget(device);
        if (status == AIMDO_OK) status = transfer_create(device);
        if (status == AIMDO_OK) choose_backing(device);
        device_end_resize(device, scope);
    }
    if (status == AIMDO_OK)
        device_publish(device);
    else
        free(device);
    return status;
}

int aimdo_device_open(int ordinal, aimdo_device **opened) {
    if (ordinal < 0 || ordinal >= MAX_DEVICES)
        return fail(AIMDO_MISUSE, "device %d is outside 0..%d", ordinal, MAX_DEVICES - 1);
    os_lock(&opening);
    int status = device_find(ordinal) ? AIMDO_OK : create_device(ordinal);
    os_unlock(&opening);
    *opened = device_find(ordinal);
    return status;
}

int aimdo_device_set_budget(aimdo_device *device, uint64_t limit_bytes, uint64_t headroom_bytes) {
    /* Uploads pin their pages until they are queued. */
    transfer_finish_queuing(device);
    driver_scope scope = device_begin_resize(device);
    device->cause = AIMDO_CAUSE_SETTING;
    os_lock(&device->state);
    device->budget.limit_bytes = limit_bytes;
    device->budget.headroom_bytes = least(headroom_bytes, device->hardware.total_bytes);
    os_unlock(&device->state);
    int status = measure_budget(device);
    evict_to_budget(device, 0);
    recovery_restart_all(device);
    device_end_resize(device, scope);
    return status;
}

int aimdo_transfer_set_plan(aimdo_device *device, const aimdo_transfer_plan *plan) {
    transfer *engine = device->transfer;
    uint64_t staging_bytes = least(plan->staging_bytes, plan->pinned_limit_bytes);
    driver_scope scope = transfer_enter(engine);
    /* Others may since have let go of what they had locked. */
    bool is_idle = !engine->sets && !engine->locked_bytes;
    if (is_idle || plan->pinned_limit_bytes != engine->lock_limits.setting_bytes)
        lock_limit_forget_refusal(engine);
    engine->lock_limits.setting_bytes = plan->pinned_limit_bytes;
    engine->ring.planned_bytes = plan->ring_bytes;
    engine->ring.page_bytes = plan->ring_page_bytes;
    int status = ring_apply_plan(&engine->ring);
    if (status == AIMDO_OK) status = upload_resize_staging(&engine->uploads, staging_bytes);
    if (status == AIMDO_OK) status = unlock_to_setting(engine);
    if (status == AIMDO_OK) status = unlock_for_ram(engine, -ram_room_under_limit(RAM_NEEDED));
    transfer_leave(engine, scope);
    return status;
}
