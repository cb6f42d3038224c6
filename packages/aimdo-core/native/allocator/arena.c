#include "allocator/arena.h"

#include <stdlib.h>
#include <string.h>

#define PAGE_BYTES (8U << 20U)
/* As torch's own allocator gives. Kernels choose their code by alignment. */
#define ALIGNMENT 512U

/* The first block that ends after `offset`. */
static size_t index_after(const arena *self, uint64_t offset) {
    size_t low = 0;
    for (size_t high = self->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (self->live[middle].offset + self->live[middle].size > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool is_free(const arena *self, uint64_t offset, uint64_t size) {
    size_t index = index_after(self, offset);
    return index == self->count || self->live[index].offset >= offset + size;
}

/* The smallest gap that will do, or else the top. */
static uint64_t best_fit(const arena *self, uint64_t size) {
    uint64_t best = 0;
    uint64_t best_gap = UINT64_MAX;
    uint64_t end = 0;
    for (size_t i = 0; i < self->count; i++) {
        uint64_t gap = self->live[i].offset - end;
        if (gap >= size && gap < best_gap) {
            best = end;
            best_gap = gap;
        }
        end = self->live[i].offset + self->live[i].size;
    }
    return best_gap == UINT64_MAX ? end : best;
}

static int hold_up_to(arena *self, uint64_t end) {
    if (end <= self->held_bytes) return AIMDO_OK;
    const driver_device *hardware = &self->device->hardware;
    uint64_t page_bytes = round_up(PAGE_BYTES, hardware->granularity_bytes);
    int status = AIMDO_OK;
    if (!self->vbar)
        status = aimdo_vbar_create(self->device, round_up(hardware->total_bytes, page_bytes),
                                   page_bytes, &self->vbar);
    end = round_up(end, page_bytes);
    if (status == AIMDO_OK)
        status = aimdo_vbar_hold(self->vbar, self->held_bytes, end - self->held_bytes);
    if (status == AIMDO_OK) self->held_bytes = end;
    return status;
}

int arena_take(arena *self, uint64_t size, uint64_t preferred, block **taken) {
    if (self->count == self->capacity) {
        block *larger = realloc(self->live, 2 * (self->count + 1) * sizeof *larger);
        if (!larger) return fail(AIMDO_EXHAUSTED, "no host memory for a planner");
        self->live = larger;
        self->capacity = 2 * (self->count + 1);
    }
    size = round_up(size, ALIGNMENT);
    uint64_t offset = preferred ? preferred - self->vbar->address : 0;
    if (!preferred || !is_free(self, offset, size)) offset = best_fit(self, size);
    int status = hold_up_to(self, offset + size);
    if (status != AIMDO_OK) return status;

    size_t index = index_after(self, offset);
    *taken = &self->live[index];
    memmove(*taken + 1, *taken, (self->count++ - index) * sizeof(block));
    **taken = (block){.offset = offset, .size = size};
    self->used_bytes += size;
    self->spanned_bytes = greatest(self->spanned_bytes, offset + size);
    return AIMDO_OK;
}

block *arena_find(const arena *self, uint64_t address) {
    if (!self->count) return NULL;
    uint64_t offset = address - self->vbar->address;
    size_t index = index_after(self, offset);
    return index < self->count && self->live[index].offset == offset ? &self->live[index] : NULL;
}

void arena_give_back(arena *self, block *taken) {
    self->used_bytes -= taken->size;
    self->trimmed = false;
    memmove(taken, taken + 1, (--self->count - (size_t)(taken - self->live)) * sizeof(block));
}

static void trim(arena *self) {
    uint64_t page_bytes = self->vbar->page_bytes;
    for (uint64_t offset = 0; offset < self->held_bytes; offset += page_bytes) {
        if (is_free(self, offset, page_bytes))
            aimdo_vbar_unpin_if_pinned(self->vbar, offset, page_bytes);
    }
    self->trimmed = vbar_retire(self->vbar) == AIMDO_OK;
}

int arena_dissolve(arena *self) {
    if (self->count) {
        if (!self->trimmed) trim(self);
        return fail(AIMDO_IN_USE, "%zu of a planner's allocations are alive", self->count);
    }
    int status = self->vbar ? aimdo_vbar_destroy(self->vbar) : AIMDO_OK;
    if (status != AIMDO_OK) return status;
    free(self->live);
    *self = (arena){0};
    return AIMDO_OK;
}
