/* What the GPU finds at each of its addresses. */
#include "stand_in.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct mapping {
    uint64_t address, size;
    char *host;
    const buffer *owner; /* NULL for shared virtual memory */
    struct mapping *next;
} mapping;

/* The newest comes first, and hides shared memory that has since been freed. */
static mapping *mappings;

static void add(uint64_t address, uint64_t size, void *host, const buffer *owner) {
    mapping *added = allocated(sizeof *added);
    *added = (mapping){address, size, host, owner, mappings};
    mappings = added;
}

static bool is_shown_to_cpu(const buffer *owner) {
    return gpu.cpu_visible && owner && owner->in_vram;
}

static void replace_cpu_mapping(uint64_t address, uint64_t size, int access, int flags,
                                uint64_t offset) {
    if (mmap((void *)address, size, access, flags | MAP_FIXED, gpu.file, (off_t)offset) ==
        MAP_FAILED)
        gpu_fault("a refusal to map %#" PRIx64 " for the CPU", address);
}

bool page_table_map(const buffer *owner, uint64_t offset, uint64_t size, uint64_t address) {
    for (const mapping *next = mappings; next; next = next->next) {
        if (next->owner && address < next->address + next->size && next->address < address + size)
            return false;
    }
    add(address, size, owner->host + offset, owner);
    if (is_shown_to_cpu(owner))
        replace_cpu_mapping(address, size, PROT_READ | PROT_WRITE, MAP_SHARED,
                            owner->offset + offset);
    return true;
}

static void unmap_within(const buffer *owner, uint64_t first, uint64_t last) {
    for (mapping **link = &mappings; *link;) {
        mapping *next = *link;
        if (next->owner != owner || next->address < first || next->address > last) {
            link = &next->next;
            continue;
        }
        if (is_shown_to_cpu(owner))
            replace_cpu_mapping(next->address, next->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS,
                                0);
        *link = next->next;
        free(next);
    }
}

void page_table_unmap(const buffer *owner, uint64_t address) {
    unmap_within(owner, address, address);
}

void page_table_unmap_all(const buffer *owner) { unmap_within(owner, 0, UINT64_MAX); }

void page_table_share(uint64_t address, uint64_t size) {
    add(address, size, (void *)address, NULL);
}

/* Cuts `size` down to what lies in one piece. */
static char *translate(uint64_t address, uint64_t *size) {
    for (const mapping *next = mappings; next; next = next->next) {
        uint64_t offset = address - next->address;
        if (offset >= next->size) continue;
        if (*size > next->size - offset) *size = next->size - offset;
        return next->host + offset;
    }
    gpu_fault("a page fault at %#" PRIx64, address);
}

void *gpu_reach(uint64_t address) { return translate(address, &(uint64_t){1}); }

void gpu_copy(uint64_t destination, uint64_t source, uint64_t size) {
    for (uint64_t done = 0, piece = 0; done < size; done += piece) {
        piece = size - done;
        char *to = translate(destination + done, &piece);
        const char *from = translate(source + done, &piece);
        memmove(to, from, piece);
    }
}

void gpu_run_copy(uint64_t destination, uint64_t source, uint64_t size) {
    pthread_mutex_lock(&gpu_lock);
    gpu_copy(destination, source, size);
    pthread_mutex_unlock(&gpu_lock);
}

void gpu_fill(uint64_t destination, const void *pattern, uint64_t period, uint64_t size) {
    for (uint64_t done = 0, piece = 0; done < size; done += piece) {
        piece = size - done;
        char *to = translate(destination + done, &piece);
        for (uint64_t i = 0; i < piece; i++) to[i] = ((const char *)pattern)[(done + i) % period];
    }
}
