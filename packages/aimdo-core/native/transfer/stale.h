/* The parts of a weight's home that its host bytes have left behind. */
#ifndef AIMDO_STALE_H
#define AIMDO_STALE_H

#include <stdbool.h>
#include <stdint.h>

/* A weight is tracked in at most this many equal parts. */
#define STALE_PARTS 1024U

/* All zeros is "nothing of the home is worth keeping". */
typedef struct stale_parts {
    int64_t signature; /* of the pages that hold the rest */
    uint64_t bits[STALE_PARTS / 64];
} stale_parts;

/* `size` is the weight's, and `begin < end <= size`. */
void stale_mark(stale_parts *self, uint64_t size, uint64_t begin, uint64_t end);
/* Takes out the first run of stale bytes. False if there is none. */
bool stale_take(stale_parts *self, uint64_t size, uint64_t *begin, uint64_t *end);

#endif
