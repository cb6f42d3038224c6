/* A weight, and the set that it belongs to. The transfer lock guards both. */
#ifndef AIMDO_WEIGHT_H
#define AIMDO_WEIGHT_H

#include "residency/dirty.h"
#include "residency/fault.h"
#include "transfer/stale.h"
#include "transfer/stall.h"
#include "transfer/upload.h"

/* As torch's allocator aligns: libraries choose their kernels by alignment. */
#define HOME_ALIGNMENT 512

struct aimdo_weight {
    aimdo_weights *set;
    uint64_t index;
    host_source host;
    locked_part locked;
    uint64_t offset, size;   /* of its home */
    bool derived;            /* the caller fills its home: see aimdo.h */
    device_copy home;        /* its copy in the VBAR */
    aimdo_locked_block copy; /* see locked_copy.h */
    bool copy_was_filled, copy_is_current;
    unsigned graph_reads;
    uint64_t last_use;
    unsigned mispredictions; /* a score, which right guesses wear down */
    bool embedding, on_demand;
    bool speculative; /* prefetched, and never yet used */
    bool locked_by_owner;
    bool lock_refused; /* where it lies */
    bool streamed_before;
    bool has_place_in_ram; /* see ram_share.h */
    bool is_only_on_disk;  /* it has had no place since it was last read */
    bool repeats;          /* its latest use came soon after the one before */
    bool resent;           /* and it had left the ring by then */
    bool opens_call;       /* it has been the first that a call used */
    bool uploaded;         /* since its source was last let go of */
    bool closed;           /* it takes no more leases */
    bool vacant;           /* and has none, so another may take its place and its home */
    uint64_t fences_due;   /* the engine's count, before which queued work may read its home */
    stale_parts stale;
    /* See written.h. */
    bool writable;
    dirty_range dirty;
    bool is_downloading; /* from the ring, until that event */
    void *downloaded;
};

struct aimdo_weights {
    struct transfer *transfer;
    aimdo_vbar *vbar;
    aimdo_weights *next;
    uint64_t locked_bytes, uploaded_bytes, lease_count;
    uint64_t repeated_bytes, resent_bytes;
    stall_account stalls;
    void *pass_began;    /* an event */
    aimdo_pass at_start; /* the running totals then */
    bool timing;
    uint64_t speculative_bytes;
    uint64_t ram_shared_at_ns;
    bool ram_is_short;  /* some of its weights then had no place */
    uint64_t recording; /* the number of the last one that read it */
    bool closed;
    uint64_t fences_due; /* for the homes that have been vacated */
    uint64_t count, capacity;
    aimdo_weight **weights; /* each lasts as long as the set, since the forecast names them */
};

/* How far past an aligned address its home lies, and so its other copies too. */
static inline uint64_t weight_skew(const aimdo_weight *weight) {
    return weight->offset % HOME_ALIGNMENT;
}

static inline char *locked_copy_on_host(const aimdo_weight *weight) {
    return (char *)weight->copy.address + weight_skew(weight);
}

/* 0 if kernels cannot read it. */
static inline uint64_t locked_copy_on_device(const aimdo_weight *weight) {
    return weight->copy.on_device ? weight->copy.on_device + weight_skew(weight) : 0;
}

static inline bool weight_is_resident(const aimdo_weight *weight) {
    int64_t signature = weight->home.signature ? weight->home.signature : weight->stale.signature;
    return vbar_peek(weight->set->vbar, weight->offset, weight->size, signature) == RANGE_INTACT;
}

#endif
