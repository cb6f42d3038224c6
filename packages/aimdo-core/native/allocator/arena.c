#include "allocator/arena.h"

#include <stdlib.h>

#include "residency/vbar.h"

#define PAGE_BYTES (8U << 20U)
/* As torch's own allocator gives. Kernels choose their code by alignment. */
#define ALIGNMENT 512U

/* The smallest gap that will do, or else the top. */
static uint64_t best_fit(const arena *self, uint64_t size) {
    uint64_t best = 0;
    uint64_t best_gap = UINT64_MAX;
    uint64_t end = self->vbar->address;
    for (size_t i = 0; i < self->live.count; i++) {
        const span *next = &self->live.sorted[i];
        uint64_t gap = next->address - end;
        if (gap >= size && gap < best_gap) {
            best = end;
            best_gap = gap;
        }
        end = next->address + next->size;
    }
    return best_gap == UINT64_MAX ? end : best;
}

static int create_vbar(arena *self) {
    const driver_device *hardware = &self->device->hardware;
    uint64_t page_bytes = round_up(PAGE_BYTES, hardware->granularity_bytes);
    /* With no addresses it holds nothing, and the driver serves the allocations. */
    return aimdo_vbar_create_movable(self->device, round_up(hardware->total_bytes, page_bytes),
                                     page_bytes, &self->vbar);
}

static int hold_up_to(arena *self, uint64_t end) {
    if (end <= self->held_bytes) return AIMDO_OK;
    end = round_up(end, self->vbar->page_bytes);
    int status = aimdo_vbar_hold(self->vbar, self->held_bytes, end - self->held_bytes);
    if (status == AIMDO_OK) self->held_bytes = end;
    return status;
}

int arena_take(arena *self, uint64_t size, uint64_t preferred, span **taken) {
    int status = self->vbar ? AIMDO_OK : create_vbar(self);
    if (status != AIMDO_OK) return status;
    size = round_up(size, ALIGNMENT);
    bool available = preferred && !spans_find(&self->live, preferred, size);
    uint64_t address = available ? preferred : best_fit(self, size);
    uint64_t end = address - self->vbar->address + size;
    status = hold_up_to(self, end);
    if (status != AIMDO_OK) return status;

    *taken = spans_add(&self->live, address, size);
    if (!*taken) return fail(AIMDO_EXHAUSTED, "no host memory for a planner");
    self->used_bytes += size;
    self->spanned_bytes = greatest(self->spanned_bytes, end);
    return AIMDO_OK;
}

span *arena_find(const arena *self, uint64_t address) {
    span *found = spans_find(&self->live, address, 1);
    return found && found->address == address ? found : NULL;
}

void arena_give_back(arena *self, uint64_t address) {
    self->used_bytes -= spans_remove(&self->live, address);
    self->trimmed = false;
}

static void trim(arena *self) {
    uint64_t page_bytes = self->vbar->page_bytes;
    for (uint64_t offset = 0; offset < self->held_bytes; offset += page_bytes) {
        if (!spans_find(&self->live, self->vbar->address + offset, page_bytes))
            aimdo_vbar_unpin_if_pinned(self->vbar, offset, page_bytes);
    }
    self->trimmed = vbar_retire(self->vbar) == AIMDO_OK;
}

int arena_release(arena *self) {
    if (self->live.count) {
        if (!self->trimmed) trim(self);
        return fail(AIMDO_IN_USE, "%zu of a planner's allocations are alive", self->live.count);
    }
    int status = self->vbar ? aimdo_vbar_destroy(self->vbar) : AIMDO_OK;
    if (status != AIMDO_OK) return status;
    free(self->live.sorted);
    *self = (arena){0};
    return AIMDO_OK;
}
