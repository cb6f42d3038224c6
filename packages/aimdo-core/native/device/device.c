#include "device/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/probe.h"
#include "residency/evict.h"
#include "transfer/transfer.h"

#define MIN_PAGE_BYTES (2U << 20U)

static _Thread_local bool fences_waived;
static atomic_bool virtual_memory_forgone;
static os_mutex opening;
static _Atomic(aimdo_device *) devices[MAX_DEVICES];

aimdo_device *device_find(int ordinal) {
    return ordinal >= 0 && ordinal < MAX_DEVICES ? atomic_load(&devices[ordinal]) : NULL;
}

driver_scope device_begin_resize(aimdo_device *device) {
    driver_scope scope;
    os_lock(&device->resize);
    device->cause = AIMDO_CAUSE_REQUEST;
    driver.enter(&device->hardware, &scope);
    return scope;
}

void device_end_resize(aimdo_device *device, driver_scope scope) {
    driver.leave(&device->hardware, &scope);
    os_unlock(&device->resize);
}

uint64_t aimdo_thread_number(void) {
    static atomic_uint_fast64_t count;
    static _Thread_local uint64_t number;
    if (!number) number = ++count;
    return number;
}

void aimdo_forgo_virtual_memory(void) { virtual_memory_forgone = true; }

void aimdo_waive_fences(int waived) { fences_waived = waived != 0; }

bool device_may_evict(void) { return fences_waived || !aimdo_capture_active(); }

int device_fence(void) {
    if (aimdo_capture_active())
        return fences_waived ? AIMDO_OK : fail(AIMDO_CAPTURING, "a graph capture is under way");
    int code;
    RETRY(code, driver.synchronize());
    return check_driver(code, "wait for the device");
}

int aimdo_device_wait(aimdo_device *device) {
    driver_scope scope = device_begin_resize(device);
    int status = device_fence();
    device_end_resize(device, scope);
    return status;
}

void device_settle(aimdo_device *device) {
    uint64_t settle_ns = atomic_load(&device->settle_ns);
    if (settle_ns) os_sleep_ns(settle_ns);
}

static int open_hardware(aimdo_device *device) {
    driver_device *hardware = &device->hardware;
    int code = driver.open(hardware);
    if (code != DRIVER_OK)
        return fail(AIMDO_UNAVAILABLE, "could not open device %d: %s (driver error %d)",
                    hardware->ordinal, driver.describe(code), code);
    if (hardware->granularity_bytes < MIN_PAGE_BYTES) hardware->granularity_bytes = MIN_PAGE_BYTES;
    atomic_store(&device->settle_ns, hardware->settle_ns);
    if (!hardware->compute_only) os_adapter_find(&hardware->id, &device->adapter);
    if (device->adapter.spills && !device->adapter.handle)
        device_notice(device, AIMDO_NOTICE_NO_SYSTEM_BUDGET);
    return AIMDO_OK;
}

static void choose_backing(aimdo_device *device) {
    bool *usable = &device->hardware.virtual_memory;
    *usable = *usable && !virtual_memory_forgone &&
              probe_virtual_memory(&device->hardware, device->transfer->uploads.stream);
    if (!*usable && !virtual_memory_forgone) device_notice(device, AIMDO_NOTICE_NO_VIRTUAL_MEMORY);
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
        status = budget_measure(device);
        if (status == AIMDO_OK) status = transfer_create(device);
        if (status == AIMDO_OK) choose_backing(device);
        device_end_resize(device, scope);
    }
    if (status == AIMDO_OK)
        atomic_store(&devices[ordinal], device);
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

void aimdo_device_describe(aimdo_device *device, aimdo_device_info *info) {
    *info = (aimdo_device_info){
        .total_bytes = device->hardware.total_bytes,
        .granularity_bytes = device->hardware.granularity_bytes,
        .ram_bytes = device->ram_bytes,
        .hook_calls = atomic_load(&device->hook_calls),
    };
    os_lock(&device->state);
    info->held_bytes = device->budget.held_bytes;
    info->seen_bytes = device->budget.seen_bytes;
    info->free_bytes = device->budget.free_bytes > 0 ? (uint64_t)device->budget.free_bytes : 0;
    info->evicted_bytes = device->evicted_bytes;
    memcpy(info->evicted_bytes_by_cause, device->evicted_bytes_by_cause,
           sizeof device->evicted_bytes_by_cause);
    os_unlock(&device->state);
}

void aimdo_device_identify(aimdo_device *device, aimdo_device_traits *traits) {
    const driver_device *hardware = &device->hardware;
    *traits = (aimdo_device_traits){
        .integrated = hardware->integrated,
        .virtual_memory = hardware->virtual_memory,
        .spills = device->adapter.spills,
        .system_budget = device->adapter.handle != NULL,
        .settle_ns = atomic_load(&device->settle_ns),
        .runtime_version = (uint64_t)hardware->runtime_version,
    };
    (void)snprintf(traits->name, sizeof traits->name, "%s", hardware->name);
    (void)snprintf(traits->architecture, sizeof traits->architecture, "%s", hardware->architecture);
    (void)snprintf(traits->free_source, sizeof traits->free_source, "%s", hardware->free_source);
    if (hardware->runtime)
        os_library_path(hardware->runtime, traits->runtime_path, sizeof traits->runtime_path);
}

void aimdo_device_set_settle(aimdo_device *device, uint64_t settle_ns) {
    atomic_store(&device->settle_ns, settle_ns);
}

void aimdo_shut_down(void) {
    if (driver.shut_down) driver.shut_down();
}

uint32_t aimdo_device_take_notices(aimdo_device *device) {
    return atomic_exchange(&device->notices, 0);
}

int device_poll(aimdo_device *device, aimdo_cause cause) {
    driver_scope scope = device_begin_resize(device);
    int status = budget_measure(device);
    bool claimed = cause == AIMDO_CAUSE_UNSEEN && device->budget.claimed_bytes;
    device->cause = claimed ? AIMDO_CAUSE_NEIGHBOUR : cause;
    evict_to_budget(device, 0);
    device_end_resize(device, scope);
    pageout_prompt(device);
    return status;
}

int aimdo_device_poll(aimdo_device *device) { return device_poll(device, AIMDO_CAUSE_UNSEEN); }

int aimdo_device_set_budget(aimdo_device *device, uint64_t limit_bytes, uint64_t headroom_bytes) {
    /* Uploads pin their pages until they are queued. */
    transfer_finish_queuing(device);
    driver_scope scope = device_begin_resize(device);
    device->cause = AIMDO_CAUSE_SETTING;
    os_lock(&device->state);
    device->budget.limit_bytes = limit_bytes;
    device->budget.headroom_bytes = least(headroom_bytes, device->hardware.total_bytes);
    os_unlock(&device->state);
    int status = budget_measure(device);
    evict_to_budget(device, 0);
    recovery_restart_all(device);
    device_end_resize(device, scope);
    return status;
}

uint64_t aimdo_device_spare_bytes(aimdo_device *device) {
    budget_refresh(device);
    os_lock(&device->state);
    uint64_t spare = budget_growth_bytes(&device->budget, 0);
    os_unlock(&device->state);
    return spare;
}
