/* Callers' host memory that kernels read. It shares the limit on page-locking with the weights. */
#include "transfer/pagelock.h"

static uint64_t map(transfer *engine, void *address, uint64_t size) {
    if (!pagelock_has_room(engine, size) || driver.lock_host(address, size) != DRIVER_OK) return 0;
    uint64_t on_device = 0;
    int code = driver.locate_locked(address, &on_device);
    if (code == DRIVER_OK) {
        engine->locked_bytes += size;
        return on_device;
    }
    RETRY(code, driver.unlock_host(address));
    return 0;
}

uint64_t aimdo_host_map(aimdo_device *device, void *address, uint64_t size) {
    driver_scope scope = transfer_enter(device->transfer);
    uint64_t on_device = map(device->transfer, address, size);
    transfer_leave(device->transfer, scope);
    return on_device;
}

static int unmap(transfer *engine, void *address, uint64_t size) {
    int status = transfer_fence(engine);
    if (status != AIMDO_OK) return status;
    int code;
    RETRY(code, driver.unlock_host(address));
    if (code == DRIVER_OK) engine->locked_bytes -= size;
    return check_driver(code, "unlock host memory");
}

int aimdo_host_unmap(aimdo_device *device, void *address, uint64_t size) {
    driver_scope scope = transfer_enter(device->transfer);
    int status = unmap(device->transfer, address, size);
    transfer_leave(device->transfer, scope);
    return status;
}
