#include "transfer/stale.h"

#include "device/device.h"

/* A smaller copy takes as long. */
#define MIN_PART_BYTES 4096U

static uint64_t part_bytes(uint64_t size) {
    return round_up((size / STALE_PARTS) + 1, MIN_PART_BYTES);
}

static uint64_t bit_of(uint64_t part) { return 1ULL << (part % 64); }

static bool take_part(stale_parts *self, uint64_t part) {
    bool stale = part < STALE_PARTS && (self->bits[part / 64] & bit_of(part));
    if (stale) self->bits[part / 64] &= ~bit_of(part);
    return stale;
}

void stale_mark(stale_parts *self, uint64_t size, uint64_t begin, uint64_t end) {
    for (uint64_t part = begin / part_bytes(size); part * part_bytes(size) < end; part++)
        self->bits[part / 64] |= bit_of(part);
}

bool stale_take(stale_parts *self, uint64_t size, uint64_t *begin, uint64_t *end) {
    uint64_t first = 0;
    while (first < STALE_PARTS && !take_part(self, first)) first++;
    uint64_t after = first + 1;
    while (take_part(self, after)) after++;
    *begin = first * part_bytes(size);
    *end = least(after * part_bytes(size), size);
    return first < STALE_PARTS;
}
