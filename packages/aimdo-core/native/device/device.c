#include "device/device.h"

#include "device/hazard.h"

#include <stdio.h>
#include <string.h>

static _Thread_local bool fences_waived, is_recording;
static atomic_int captures;
static atomic_uint_fast64_t capture_count;
static _Atomic(aimdo_device *) devices[MAX_DEVICES];

aimdo_device *device_find(int ordinal) {
    return ordinal >= 0 && ordinal < MAX_DEVICES ? atomic_load(&devices[ordinal]) : NULL;
}

void device_publish(aimdo_device *device) {
    atomic_store(&devices[device->hardware.ordinal], device);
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

void device_capture_begins(void) {
    atomic_fetch_add(&captures, 1);
    atomic_fetch_add(&capture_count, 1);
    aimdo_hazard_revoke();
    /* Lets any fence that has already started finish. */
    for (int ordinal = 0; ordinal < MAX_DEVICES; ordinal++) {
        aimdo_device *device = device_find(ordinal);
        if (!device) continue;
        os_lock(&device->resize);
        os_unlock(&device->resize);
    }
}

void device_capture_ends(void) { atomic_fetch_sub(&captures, 1); }

uint64_t device_capture_count(void) { return atomic_load(&capture_count); }

int aimdo_capture_active(void) { return atomic_load(&captures) > 0; }

void aimdo_waive_fences(int waived) { fences_waived = waived != 0; }

int aimdo_stream_is_capturing(aimdo_device *device, void *stream) {
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    bool capturing = driver.is_capturing(stream);
    driver.leave(&device->hardware, &scope);
    return capturing;
}

void device_quiesce(aimdo_device *device) {
    driver_scope scope = device_begin_resize(device);
    /* Freeing a plain allocation waits for the device by itself. */
    atomic_store(&device->quiescent, device->hardware.virtual_memory && !aimdo_capture_active());
    bool is_being_read = hazard_revoke_over(0, UINT64_MAX);
    if (is_being_read || device_fence() != AIMDO_OK) atomic_store(&device->quiescent, false);
    device_end_resize(device, scope);
}

void device_note_unpin(aimdo_device *device) {
    if (atomic_load(&device->quiescent) && !is_recording) atomic_store(&device->quiescent, false);
}

void device_set_recording(bool recording) { is_recording = recording; }

bool device_may_evict(aimdo_device *device) {
    return fences_waived || atomic_load(&device->quiescent) || !aimdo_capture_active();
}

int device_fence_to_evict(aimdo_device *device) {
    return atomic_load(&device->quiescent) ? AIMDO_OK : device_fence();
}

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
        .is_paged = device->adapter.is_paged,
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
