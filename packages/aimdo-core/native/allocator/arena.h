/* Hands out spans of a VBAR, whose pages it holds from the bottom up until it is dissolved. */
#ifndef AIMDO_ARENA_H
#define AIMDO_ARENA_H

#include "residency/vbar.h"

typedef struct block {
    uint64_t offset, size;
    uint64_t scope; /* this and the next: the planner's */
    uint32_t step;
} block;

typedef struct arena {
    aimdo_device *device;
    aimdo_vbar *vbar; /* made at the first allocation */
    block *live;      /* by offset */
    size_t count, capacity;
    uint64_t used_bytes, spanned_bytes, held_bytes;
    bool trimmed; /* it holds only pages that are in use */
} arena;

/* At the address `preferred`, unless that is 0 or taken. A pointer to a block holds until the arena
 * next changes. */
int arena_take(arena *self, uint64_t size, uint64_t preferred, block **taken);
block *arena_find(const arena *self, uint64_t address);
void arena_give_back(arena *self, block *taken);
/* Nothing may be taken afterwards. AIMDO_IN_USE while any block is left. May be repeated. */
int arena_dissolve(arena *self);

#endif
