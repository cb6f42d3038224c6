/* A set of address ranges that do not overlap. The caller locks it. */
#ifndef AIMDO_SPANS_H
#define AIMDO_SPANS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct span {
    uint64_t address, size;
    uint64_t owner; /* this and the next: the caller's own */
    uint32_t tag;
} span;

/* All zeros is empty. A pointer to a span holds until the set next changes. */
typedef struct spans {
    span *sorted;
    size_t count, capacity;
} spans;

/* The first that overlaps the range, or NULL. */
span *spans_find(const spans *self, uint64_t address, uint64_t size);
/* NULL if there is no memory for it. */
span *spans_add(spans *self, uint64_t address, uint64_t size);
/* Returns the size of the one that started there, or 0. */
uint64_t spans_remove(spans *self, uint64_t address);

#endif
