/* The device memory that streamed weights pass through, in order of use.
 *
 * It is a VBAR like any other, so it is pinned only while in use and can be evicted; a slot's
 * signature shows whether it survived. The copy stream waits for a slot's last reader before it
 * overwrites it. A weight that is used again soon is read from the same slot, as when a block is
 * recomputed for its backward pass. Callers have entered the driver and hold the transfer lock. */
#ifndef AIMDO_RING_H
#define AIMDO_RING_H

#include "transfer/upload.h"

#define RING_SLOTS 96

typedef enum slot_state {
    SLOT_FREE,
    SLOT_EXPECTED,     /* prefetched for a use that the forecast still expects */
    SLOT_MISPREDICTED, /* prefetched before a wrong guess: may be used, or overwritten */
    SLOT_LEASED,
    SLOT_SPENT, /* no more uses are expected */
} slot_state;

typedef struct ring_slot {
    slot_state state;
    aimdo_weight *weight; /* NULL once it may no longer serve that weight */
    uint64_t offset, size, serial;
    unsigned expected_uses;
    device_copy copy;
    bool was_read; /* by work that is queued on `reader`, until `spent` */
    void *reader, *spent;
} ring_slot;

typedef struct ring {
    uploader *uploads;
    aimdo_vbar *vbar;
    uint64_t planned_bytes, page_bytes;
    uint64_t usable_bytes; /* less than planned when the device has no more to give */
    uint64_t head, serial;
    uint64_t graph_count; /* those that count on its addresses */
    bool launching;       /* one of those has it to itself */
    ring_slot slots[RING_SLOTS];
} ring;

/* Frees the ring if its size is not the planned one, unless a lease or a graph needs it. */
int ring_apply_plan(ring *self);
bool ring_is_leased(const ring *self);
/* Frees every slot, with no regard for its readers. */
void ring_clear(ring *self);
/* The same once none is leased or queuing, and the copy stream waits for the readers. */
int ring_retire_all(ring *self);
/* Backs as much of the ring as the budget allows, and `needed_bytes` at least, by evicting. */
bool ring_map(ring *self, uint64_t needed_bytes);
/* What a weight takes in the ring, where it is aligned as it is at home. */
uint64_t ring_bytes_for(const aimdo_weight *weight);
uint64_t ring_mapped_bytes(const ring *self);

/* The next place in the ring, as an expected slot that is pinned once and safe to upload to. NULL
 * if an expected or leased slot is in the way, or if it would have to wait for the workers. */
ring_slot *ring_claim(ring *self, aimdo_weight *weight);
/* The same for a use that is due now: it steps round leased slots, and waits. */
ring_slot *ring_claim_now(ring *self, aimdo_weight *weight);
/* Keeps a slot that holds the weight for one more use. False if there is none worth keeping. */
bool ring_expect_again(ring *self, const aimdo_weight *weight);
/* The slot that holds the weight for its next use, or NULL. */
ring_slot *ring_find(ring *self, const aimdo_weight *weight);
/* Pins and leases the slot, unless it was evicted or another stream has read it. */
bool ring_lease(ring *self, ring_slot *slot, void *stream);
int ring_release(ring *self, uint64_t address, void *stream);
void ring_mark_mispredicted(ring *self);
/* No slot serves it any more. Returns once their uploads are queued. */
void ring_forget(ring *self, const aimdo_weight *weight);

#endif
