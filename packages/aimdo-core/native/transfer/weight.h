/* A weight, and the set that it belongs to. The transfer lock guards both. */
#ifndef AIMDO_WEIGHT_H
#define AIMDO_WEIGHT_H

#include "transfer/stall.h"
#include "transfer/upload.h"

struct aimdo_weight {
    aimdo_weights *set;
    host_source host;
    locked_part locked;
    uint64_t offset;
    device_copy home; /* its copy in the VBAR */
    uint64_t last_use;
    unsigned doubt; /* from the forecast's wrong guesses of it */
    bool looked_up;
    bool gambled_on; /* prefetched, and never yet used */
    bool locked_by_owner, lock_refused;
    bool streamed_before;
    bool opens_call; /* it has been the first that a call used */
    bool uploaded;   /* since it was last invalidated */
};

struct aimdo_weights {
    struct transfer *transfer;
    aimdo_vbar *vbar;
    aimdo_weights *next;
    uint64_t locked_bytes, uploaded_bytes, lease_count;
    stall_account stalls;
    void *pass_began;    /* an event */
    aimdo_pass at_start; /* the running totals then */
    bool timing;
    uint64_t gambled_bytes;
    bool closed;
    uint64_t count;
    aimdo_weight weights[];
};

#endif
