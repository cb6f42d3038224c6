/* Callers' page-locked memory, which kernels read. It shares the limit with the weights. */
#include "transfer/locked_block.h"
#include "transfer/unlocking.h"

void aimdo_locked_block_create(aimdo_device *device, uint64_t size, int is_only_a_copy,
                               aimdo_locked_block *block) {
    driver_scope scope = transfer_enter(device->transfer);
    if (!locked_block_create(device->transfer, is_only_a_copy ? RAM_COPY : RAM_PROGRAMS, size,
                             block))
        unlock_excess(device->transfer);
    else if (is_only_a_copy)
        os_keep_from_children(block->address, block->locked_bytes);
    transfer_leave(device->transfer, scope);
}

static int after_fence(aimdo_device *device, aimdo_locked_block *block,
                       int (*release)(transfer *, aimdo_locked_block *)) {
    driver_scope scope = transfer_enter(device->transfer);
    int status = block->locked_bytes ? transfer_fence(device->transfer) : AIMDO_OK;
    if (status == AIMDO_OK) status = release(device->transfer, block);
    transfer_leave(device->transfer, scope);
    return status;
}

int aimdo_locked_block_unlock(aimdo_device *device, aimdo_locked_block *block) {
    return after_fence(device, block, locked_block_unlock);
}

int aimdo_locked_block_free(aimdo_device *device, aimdo_locked_block *block) {
    return after_fence(device, block, locked_block_free);
}
