/* The packets of a copy engine's queue, as the HSA runtime writes them for RDNA 2 to 4. */
#include "stand_in.h"

/* The operation, and above it the sub-operation. */
enum {
    NO_OPERATION = 0,
    COPY = 1,
    FENCE = 5,
    TRAP = 6,
    POLL = 8,
    ATOMIC_ADD = 10,
    FILL = 11,
    FLUSH_CACHES = 0x111,
    TIMESTAMP = 0x20D,
};

#define COUNT_MASK 0x3FFFFFFFU
#define POLLS_MEMORY (1U << 31U)

static uint64_t wide(const uint32_t *words) { return words[0] | ((uint64_t)words[1] << 32U); }

static bool poll_succeeds(const uint32_t *words) {
    if (!(words[0] & POLLS_MEMORY)) return true; /* a register */
    return (*(_Atomic uint32_t *)gpu_reach(wide(words + 1)) & words[4]) == words[3];
}

/* Returns the packet's length in words, or 0 if it has to wait. */
static unsigned perform(const uint32_t *words) {
    switch (words[0] & 0xFFFFU) {
    case NO_OPERATION:
        return 1 + ((words[0] >> 16U) & 0x3FFFU);
    case COPY:
        gpu_copy(wide(words + 5), wide(words + 3), (words[1] & COUNT_MASK) + 1);
        return 7;
    case FENCE:
        *(_Atomic uint32_t *)gpu_reach(wide(words + 1)) = words[3];
        return 4;
    case TRAP:
        return 2;
    case POLL:
        return poll_succeeds(words) ? 6 : 0;
    case ATOMIC_ADD:
        *(_Atomic uint64_t *)gpu_reach(wide(words + 1)) += wide(words + 3);
        return 8;
    case FILL:
        gpu_fill(wide(words + 1), words + 3, sizeof *words,
                 ((words[4] & COUNT_MASK) / sizeof *words + 1) * sizeof *words);
        return 5;
    case FLUSH_CACHES:
        return 5;
    case TIMESTAMP:
        *(uint64_t *)gpu_reach(wide(words + 1)) = now_ns() / NS_PER_TICK;
        return 3;
    default:
        gpu_fault("the SDMA packet %#x", words[0]);
    }
}

bool sdma_step(queue *self) {
    unsigned length = perform((const uint32_t *)(self->ring + (*self->read % self->size)));
    *self->read += length * sizeof(uint32_t);
    return length > 0;
}
