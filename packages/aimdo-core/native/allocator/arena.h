/* Hands out spans of a VBAR, whose pages it holds from the bottom up until it is released. */
#ifndef AIMDO_ARENA_H
#define AIMDO_ARENA_H

#include "base/spans.h"
#include "residency/page_table.h"

typedef struct arena {
    aimdo_device *device;
    aimdo_vbar *vbar; /* made at the first allocation */
    spans live;
    uint64_t used_bytes, spanned_bytes, held_bytes;
    bool trimmed; /* it holds only pages that are in use */
} arena;

/* At the address `preferred`, unless that is 0 or taken. A pointer to a span holds until the arena
 * next changes. */
int arena_take(arena *self, uint64_t size, uint64_t preferred, span **taken);
span *arena_find(const arena *self, uint64_t address);
void arena_give_back(arena *self, uint64_t address);
/* Nothing may be taken afterwards. AIMDO_IN_USE while any span is left. May be repeated. */
int arena_release(arena *self);

#endif
