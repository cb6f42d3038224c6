/* Callers' host memory that kernels read. It shares the limit on page-locking with the weights. */
#include "transfer/pagelock.h"

void aimdo_host_map(aimdo_device *device, void *address, uint64_t size, aimdo_host_mapping *made) {
    transfer *engine = device->transfer;
    driver_scope scope = transfer_enter(engine);
    made->locked = pagelock_has_room(engine, size) && driver.lock_host(address, size) == DRIVER_OK;
    if (made->locked) engine->locked_bytes += size;
    if (!made->locked || driver.locate_locked(address, &made->address) != DRIVER_OK)
        made->address = 0;
    transfer_leave(engine, scope);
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
