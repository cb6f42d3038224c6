/* The per-device context, and the locks.
 *
 * Lock order: the GIL, torch's allocator lock, the planners' or the transfer lock, spilling's
 * `blocks`, `resize`, `state`.
 * - `state` guards page tables, ranks and the budget. It is never held across a driver call, and
 *   it is all that a resident fault takes.
 * - `resize` is held by whoever maps or unmaps, across the fence that an eviction needs. Only
 *   threads that need memory wait for it. No holder ever calls Python or torch. */
#ifndef AIMDO_DEVICE_H
#define AIMDO_DEVICE_H

#include <stdatomic.h>

#include "base/driver.h"
#include "base/os.h"
#include "base/spans.h"
#include "base/status.h"
#include "device/budget.h"
#include "device/spill_state.h"

#define MAX_DEVICES 64

/* See residency/pageout.h. Rounds are numbered from 1. Guarded by `state`. */
typedef struct pageouts {
    atomic_bool possible; /* the device has had a writable VBAR */
    os_cond changed;
    uint64_t patience_ns;
    uint64_t wanted, begun, ended;
    atomic_uint_fast64_t failures, evictions; /* so far; read without the lock */
    bool seen_due;                            /* by the last prompt */
    bool stalled;                             /* somebody has given up waiting for this round */
} pageouts;

/* See device/graph_memory.h. Guarded by `state`. */
typedef struct graph_memory {
    atomic_bool recording;
    spans addresses; /* that the recorded graph has been given */
    uint64_t recorded_bytes;
    uint64_t unlaunched_bytes; /* of the largest graph that has yet to be launched */
} graph_memory;

struct aimdo_device {
    driver_device hardware;
    os_adapter adapter;
    uint64_t ram_bytes;
    atomic_uint_fast64_t settle_ns;
    os_mutex resize;
    os_mutex state;
    budget budget;
    aimdo_vbar *top, *bottom; /* ranked VBARs */
    aimdo_vbar *scratch;      /* the ring's: unranked, and evicted last */
    int64_t generation;
    uint64_t evicted_bytes, evicted_bytes_by_cause[AIMDO_CAUSE_COUNT];
    aimdo_cause cause; /* of what the holder of `resize` evicts */
    bool faulted;      /* since the neighbours were last told */
    struct transfer *transfer;
    pageouts pageouts;
    graph_memory graph_memory;
    spill_state spill;
    atomic_uint notices;
    atomic_bool hooks_trusted;
    atomic_bool quiescent; /* see device_quiesce() */
    atomic_uint_fast64_t hook_calls;
    atomic_uint_fast64_t pool_bytes; /* of the stream-ordered allocator, when last seen */
};

/* NULL unless that device has been opened. */
aimdo_device *device_find(int ordinal);
/* From now on it is found, by the hooks too. */
void device_publish(aimdo_device *device);

/* Takes `resize` and enters the driver. */
driver_scope device_begin_resize(aimdo_device *device);
void device_end_resize(aimdo_device *device, driver_scope scope);
/* A fence would end a graph capture, so there is none between these, on any device. */
void device_capture_begins(void);
void device_capture_ends(void);
/* Of those that have begun so far. */
uint64_t device_capture_count(void);
/* Fences before a capture. Evictions then need no fence, until work may be queued on a page that
 * has been unpinned. A lease that is being captured queues none. */
void device_quiesce(aimdo_device *device);
void device_note_unpin(aimdo_device *device);
/* Goes round this thread's work on such a lease. */
void device_set_recording(bool recording);
/* False during a graph capture, unless the device is quiescent or this thread has waived fences. */
bool device_may_evict(aimdo_device *device);
/* As the next, unless the device is quiescent. The victims have been marked. */
int device_fence_to_evict(aimdo_device *device);
/* Waits for all queued work. Needs `resize`. Refuses during a graph capture, which it would end. */
int device_fence(void);
/* Follows a batch of mappings, and returns once they keep what is written. */
void device_settle(aimdo_device *device);

static inline void device_notice(aimdo_device *device, aimdo_notice notice) {
    atomic_fetch_or(&device->notices, (unsigned)notice);
}

#endif
