/* Buffers, and the count of the VRAM that they take. */
#include "stand_in.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The offsets below are the doorbells'. */
static uint64_t unused_offset = 1U << 20U;
static uint64_t used_bytes;
static _Atomic int refusal_count;
static buffer *buffers;

static void note_cpu_mapping(uint64_t offset, uint64_t size) {
    for (buffer *next = buffers; next; next = next->next) {
        if (next->offset && offset < next->offset + next->size && next->offset < offset + size)
            next->mapped_by_cpu = true;
    }
}

/* Nobody tells us of mmap and munmap, so we ask the real kernel. */
static void find_cpu_mappings(void) {
    for (buffer *next = buffers; next; next = next->next) next->mapped_by_cpu = false;
    FILE *table = fopen("/proc/self/maps", "re");
    if (!table) gpu_fault("no /proc/self/maps");
    char line[PAGE_BYTES * 2];
    while (fgets(line, sizeof line, table)) {
        if (!strstr(line, "/memfd:gpu ")) continue;
        /* begin-end rwxp offset ... */
        char *rest = line;
        uint64_t begin = strtoull(rest, &rest, 16);
        uint64_t end = strtoull(rest + 1, &rest, 16);
        uint64_t offset = strtoull(rest + strlen(" rwxp "), NULL, 16);
        if (begin != (uintptr_t)gpu.memory) note_cpu_mapping(offset, end - begin);
    }
    (void)fclose(table);
}

static void destroy(buffer *self) {
    page_table_unmap_all(self);
    if (self->offset)
        fallocate(gpu.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)self->offset,
                  (off_t)self->size);
    if (self->in_vram) used_bytes -= self->size;
    free(self);
}

static void collect(void) {
    const buffer *released = buffers;
    while (released && released->references) released = released->next;
    if (!released) return;
    find_cpu_mappings();
    for (buffer **link = &buffers; *link;) {
        buffer *next = *link;
        if (next->references || next->mapped_by_cpu) {
            link = &next->next;
            continue;
        }
        *link = next->next;
        destroy(next);
    }
}

uint64_t buffers_free_bytes(void) {
    collect();
    return gpu.capacity_bytes - used_bytes;
}

buffer *buffer_wrap(uint64_t address, uint64_t size, void *host) {
    buffer *added = allocated(sizeof *added);
    *added = (buffer){address, size, .host = host, .references = 1, .next = buffers};
    return buffers = added;
}

buffer *buffer_create(uint64_t address, uint64_t size, bool in_vram) {
    if (in_vram && size > buffers_free_bytes()) {
        refusal_count++;
        return NULL;
    }
    buffer *added = buffer_wrap(address, size, gpu.memory + unused_offset);
    added->offset = unused_offset;
    added->in_vram = in_vram;
    /* With a gap, or the kernel would merge the mappings of neighbours. */
    unused_offset += ((size / PAGE_BYTES) + 2) * PAGE_BYTES;
    if (in_vram) used_bytes += size;
    return added;
}

void buffer_release(buffer *self) {
    if (!self->references) gpu_fault("a second release of a buffer");
    self->references--;
}

int gpu_refusal_count(void) { return refusal_count; }

uint64_t gpu_used_bytes(void) {
    pthread_mutex_lock(&gpu_lock);
    uint64_t bytes = gpu.capacity_bytes - buffers_free_bytes();
    pthread_mutex_unlock(&gpu_lock);
    return bytes;
}
