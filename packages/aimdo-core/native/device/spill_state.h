/* What the layers below the allocator know of tensors in RAM. See allocator/overflow.h. */
#ifndef AIMDO_SPILL_STATE_H
#define AIMDO_SPILL_STATE_H

#include <stdatomic.h>

#include "base/os.h"
#include "base/spans.h"

#define SPILL_LANE_EVENTS 256

/* The copies that go one way. */
typedef struct spill_lane {
    os_mutex lock; /* no other is taken under it */
    void *stream, *began, *done[SPILL_LANE_EVENTS];
    uint64_t count;
} spill_lane;

typedef struct spill_state {
    atomic_uint_fast64_t limit_bytes;  /* 0 if tensors may not spill */
    atomic_uint_fast64_t locked_bytes; /* lent or idle; it counts against the limit on locks */
    struct tensor_pages *pages;        /* guarded by `resize` */
    atomic_uint_fast64_t pages_begin, pages_end; /* their addresses */
    /* Held to take, make or release a block, across the fence. Otherwise a block that one thread is
     * releasing would be neither idle nor gone, and another would be refused for want of it. */
    os_mutex blocks;
    spill_lane lanes[2]; /* to VRAM, and to RAM */
    /* The rest is guarded by `state`. */
    spans lent; /* by the address that kernels use; each owner is a block */
    struct ram_block *idle;
    uint64_t lent_bytes, overflowed_bytes, piece_bytes, refusals;
} spill_state;

/* The calling thread has leased a weight. */
void running_note_use(void);
/* Whether it runs a model: in a call, or since it has just used the weights of one. */
bool running_a_model(void);
bool running_a_call(void);

#endif
