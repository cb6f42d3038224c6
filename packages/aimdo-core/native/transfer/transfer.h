/* A device's transfer engine.
 *
 * `lock`, the transfer lock, guards all of it. It may be held across a fence or a wait for the
 * workers, which is safe because neither they nor the pressure hooks ever take it. */
#ifndef AIMDO_TRANSFER_H
#define AIMDO_TRANSFER_H

#include "transfer/forecast.h"
#include "transfer/graph_state.h"
#include "transfer/ring.h"
#include "transfer/weight.h"

typedef struct lease_record {
    aimdo_weight *weight;
    uint64_t address, thread;
    void *stream;
    ring *ring;   /* the recorder's, if the lease is being captured */
    bool lasting; /* beyond one operation */
    bool writes;
} lease_record;

/* See lock_limit.h. */
typedef struct lock_limits {
    uint64_t setting_bytes;
    bool refused;
    uint64_t ceiling_bytes;   /* since then */
    uint64_t proven_bytes;    /* beside this much, torch's share has been seen to fit */
    aimdo_locked_block trial; /* kept only if it could not be freed */
    uint64_t measured_at_ns, system_bytes;
    int64_t ram_left_bytes, ram_left_for_program_bytes;
} lock_limits;

typedef struct transfer {
    os_mutex lock;
    aimdo_device *device;
    aimdo_weights *sets; /* the open ones */
    uint64_t locked_bytes, uploaded_bytes;
    lock_limits lock_limits;
    lease_record *leases;
    uint64_t lease_count, lease_capacity, leases_granted;
    uint64_t granted_at_upload; /* as the latest one began */
    uint64_t prepared;          /* how many of the forecast's uses have been seen to */
    bool prefetch_blocked;      /* it stopped before the end of the forecast */
    bool call_starting;         /* and has used no weight yet */
    bool past_call_end;         /* the prefetcher is working for the next call */
    uint64_t next_call_bytes;
    uint64_t fences; /* those that transfer_fence() has made */
    uploader uploads;
    void *downloads;          /* a stream: see written.h */
    os_mutex callers_lock;    /* guards the next, and is taken before `lock` */
    device_copy callers_copy; /* see copies.c */
    ring ring;
    forecast forecast;
    stall_meter stalls;
    aimdo_graph *graphs, *launching;
    recorder recorder;
    void *handover;     /* an event, for transfer_order() */
    bool replayed_last; /* no weight has been leased since a launch */
} transfer;

int transfer_create(aimdo_device *device);
/* Takes the transfer lock and enters the driver. */
driver_scope transfer_enter(transfer *self);
void transfer_leave(transfer *self, driver_scope scope);
/* Waits until uploads pin no pages. Takes no transfer lock, so hooks may call it. */
void transfer_finish_queuing(aimdo_device *device);
/* Waits for all work that is queued on the device. */
int transfer_fence(transfer *self);
int transfer_order(transfer *self, void *later, void *earlier);
/* What was prefetched may no longer be what comes next. */
void transfer_restart_prefetch(transfer *self);

#endif
