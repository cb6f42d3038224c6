/* Host memory that grows in place.
 *
 * Fresh pages are touched by the thread pool, and ahead of need, because page-locking would
 * otherwise fault them in one by one, at a tenth of its speed. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/thread_pool.h"
#include "device/device.h"

/* Without huge pages, ComfyUI's first Flux step takes 4.7 s instead of 3.3. */
#define HUGE_PAGE_BYTES (2U << 20U)
#define MAX_CAPACITY (1ULL << 46U)

struct aimdo_host_buffer {
    char *reserved, *address; /* the second starts a huge page */
    uint64_t capacity, committed_bytes;
    thread_pool_job warming;
};

static bool touch(const thread_pool_job *job, uint64_t begin, uint64_t size) {
    volatile char *memory = job->memory + begin;
    uint64_t page_bytes = os_page_bytes();
    for (uint64_t at = 0; at < size; at += page_bytes) memory[at] = 0;
    return true;
}

/* And starts to warm what it adds. */
static bool commit(aimdo_host_buffer *self, uint64_t size) {
    uint64_t end = least(round_up(size, HUGE_PAGE_BYTES), self->capacity);
    if (end <= self->committed_bytes) return true;
    thread_pool_job fresh = {touch, self->address + self->committed_bytes,
                             .size = end - self->committed_bytes};
    if (!os_commit(fresh.memory, fresh.size)) return false;
    os_prefer_huge_pages(fresh.memory, fresh.size);
    thread_pool_finish(&self->warming);
    self->warming = fresh;
    self->committed_bytes = end;
    thread_pool_start(&self->warming);
    return true;
}

uint64_t aimdo_available_ram_bytes(void) { return os_available_ram_bytes(); }

int aimdo_host_buffer_create(uint64_t capacity, aimdo_host_buffer **created) {
    aimdo_host_buffer *self = capacity <= MAX_CAPACITY ? calloc(1, sizeof *self) : NULL;
    if (self) {
        self->capacity = round_up(capacity, os_page_bytes());
        self->reserved = os_reserve(self->capacity + HUGE_PAGE_BYTES);
    }
    if (!self || !self->reserved) {
        free(self);
        return fail(AIMDO_EXHAUSTED, "could not reserve %" PRIu64 " bytes of host memory",
                    capacity);
    }
    self->address = (char *)round_up((uintptr_t)self->reserved, HUGE_PAGE_BYTES);
    *created = self;
    return AIMDO_OK;
}

void *aimdo_host_buffer_address(const aimdo_host_buffer *buffer) { return buffer->address; }

int aimdo_host_buffer_grow(aimdo_host_buffer *buffer, uint64_t size, uint64_t ahead_bytes) {
    if (size > buffer->capacity || !commit(buffer, size))
        return fail(AIMDO_EXHAUSTED, "could not grow host memory to %" PRIu64 " bytes", size);
    /* Nothing may be touched once the caller can write to it. */
    thread_pool_finish(&buffer->warming);
    commit(buffer, size + least(ahead_bytes, buffer->capacity));
    return AIMDO_OK;
}

int aimdo_host_buffer_commit(aimdo_host_buffer *buffer) {
    thread_pool_finish(&buffer->warming); /* which would zero what the caller writes */
    if (!os_commit(buffer->address, buffer->capacity))
        return fail(AIMDO_EXHAUSTED, "could not commit %" PRIu64 " bytes of host memory",
                    buffer->capacity);
    os_prefer_huge_pages(buffer->address, buffer->capacity);
    buffer->committed_bytes = buffer->capacity;
    return AIMDO_OK;
}

int aimdo_host_buffer_shrink(aimdo_host_buffer *buffer, uint64_t size) {
    thread_pool_finish(&buffer->warming);
    uint64_t end = round_up(least(size, buffer->committed_bytes), os_page_bytes());
    if (end < buffer->committed_bytes &&
        !os_decommit(buffer->address + end, buffer->committed_bytes - end))
        return fail(AIMDO_EXHAUSTED, "the system would not take host memory back");
    buffer->committed_bytes = end;
    return AIMDO_OK;
}

void aimdo_host_buffer_destroy(aimdo_host_buffer *buffer) {
    thread_pool_finish(&buffer->warming);
    os_unreserve(buffer->reserved, buffer->capacity + HUGE_PAGE_BYTES);
    free(buffer);
}

int aimdo_host_lock(aimdo_device *device, void *address, uint64_t size) {
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    int status = check_driver(driver.lock_host(address, size), "page-lock host memory");
    driver.leave(&device->hardware, &scope);
    return status;
}

int aimdo_host_unlock(aimdo_device *device, void *address) {
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    int status = check_driver(driver.unlock_host(address), "unlock host memory");
    driver.leave(&device->hardware, &scope);
    return status;
}
