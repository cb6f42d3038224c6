/* A request that a hook has seen. */
#ifndef AIMDO_ALLOCATION_H
#define AIMDO_ALLOCATION_H

#include <stdbool.h>
#include <stdint.h>

typedef struct allocation {
    int ordinal;
    uint64_t size;
    uint64_t growth_bytes; /* what it takes from the device: less than `size` if a pool helps */
    bool measure;          /* false only if neither it nor its pool has taken any since */
    int (*attempt)(void *arguments);
    void *arguments;
    uint64_t *address; /* where the attempt puts it; NULL for memory that has none yet */
    bool is_cached;    /* if it fails, its caller empties a cache and asks again */
    bool is_piece;     /* of an expandable segment */
    int (*attempt_in_ram)(void *arguments); /* for a piece, if the driver can */
    const void *const *stream;              /* if it is stream-ordered */
} allocation;

#endif
