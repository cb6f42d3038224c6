#include "transfer/locked_block.h"

#include "transfer/lock_limit.h"

/* On an H100's host this makes 10 GB/s, and cuMemHostAlloc 1.2. */
static int lock_own_memory(uint64_t size, aimdo_locked_block *block) {
    aimdo_host_buffer *buffer = NULL;
    if (aimdo_host_buffer_create(size, &buffer) != AIMDO_OK) return DRIVER_UNKNOWN_ERROR;
    void *address = aimdo_host_buffer_address(buffer);
    int code = aimdo_host_buffer_grow(buffer, size, 0) == AIMDO_OK ? driver.lock_host(address, size)
                                                                   : DRIVER_UNKNOWN_ERROR;
    if (code == DRIVER_OK)
        *block = (aimdo_locked_block){.address = address, .buffer = buffer};
    else
        aimdo_host_buffer_destroy(buffer);
    return code;
}

int locked_memory_create(uint64_t size, locked_allocator special, aimdo_locked_block *block) {
    locked_allocator allocate = special ? special : driver.allocate_locked;
    bool is_drivers = special || driver.prefers_allocate_locked;
    int code = is_drivers ? DRIVER_UNKNOWN_ERROR : lock_own_memory(size, block);
    for (int i = 0; i < DRIVER_TRIES && code != DRIVER_OK && code != DRIVER_OUT_OF_MEMORY; i++)
        code = allocate(size, &block->address);
    if (code != DRIVER_OK) {
        block->address = NULL;
        return code;
    }
    block->locked_bytes = size;
    RETRY(code, driver.locate_locked(block->address, &block->on_device));
    if (code != DRIVER_OK) block->on_device = 0;
    return DRIVER_OK;
}

static int unlock_memory(aimdo_locked_block *block) {
    int code = DRIVER_OK;
    if (block->locked_bytes)
        RETRY(code, (block->buffer ? driver.unlock_host : driver.free_locked)(block->address));
    if (code == DRIVER_OK) block->locked_bytes = block->on_device = 0;
    return code;
}

int locked_memory_release(aimdo_locked_block *block) {
    int code = unlock_memory(block);
    if (code != DRIVER_OK) return code;
    if (block->buffer) aimdo_host_buffer_destroy(block->buffer);
    *block = (aimdo_locked_block){0};
    return DRIVER_OK;
}

static bool create(transfer *engine, uint64_t size, aimdo_locked_block *block) {
    int code = locked_memory_create(size, NULL, block);
    if (code == DRIVER_OK) engine->locked_bytes += size;
    if (code != DRIVER_OK && code != DRIVER_CAPTURING) lock_limit_note_refusal(engine);
    return code == DRIVER_OK;
}

bool locked_block_create(transfer *engine, ram_kind kind, uint64_t size,
                         aimdo_locked_block *block) {
    *block = (aimdo_locked_block){0};
    size = round_up(size, os_page_bytes());
    if (!lock_limit_has_room(engine, kind, size) || !create(engine, size, block)) return false;
    block->copy_bytes = kind == RAM_COPY ? size : 0;
    ram_count(RAM_COPY, (int64_t)block->copy_bytes);
    return true;
}

static int give_back(transfer *engine, aimdo_locked_block *block,
                     int (*how)(aimdo_locked_block *)) {
    uint64_t size = block->locked_bytes;
    int status = check_driver(how(block), "give back page-locked memory");
    if (status == AIMDO_OK) engine->locked_bytes -= size;
    return status;
}

int locked_block_unlock(transfer *engine, aimdo_locked_block *block) {
    return block->buffer ? give_back(engine, block, unlock_memory) : AIMDO_OK;
}

int locked_block_free(transfer *engine, aimdo_locked_block *block) {
    int64_t copy_bytes = (int64_t)block->copy_bytes;
    int status = give_back(engine, block, locked_memory_release);
    if (status == AIMDO_OK) ram_count(RAM_COPY, -copy_bytes);
    return status;
}

bool locked_block_try(transfer *engine, uint64_t size) {
    aimdo_locked_block *trial = &engine->lock_limits.trial;
    bool made = locked_block_free(engine, trial) == AIMDO_OK &&
                create(engine, round_up(size, os_page_bytes()), trial);
    locked_block_free(engine, trial);
    return made;
}
