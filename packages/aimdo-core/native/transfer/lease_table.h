/* The leases that are held, and how they end. All but the last need the transfer lock. */
#ifndef AIMDO_LEASE_TABLE_H
#define AIMDO_LEASE_TABLE_H

#include "transfer/transfer.h"

/* Where a weight that has no room at home is read. The last two prefer its page-locked copy. */
typedef enum lease_route {
    ROUTE_ANY,
    ROUTE_HOME,
    ROUTE_STORED, /* for what a weight is derived from, which is never at home */
    ROUTE_ROWS,
    ROUTE_ROWS_IF_CAPTURED,
} lease_route;

bool lease_is_at_home(const aimdo_weight *weight, uint64_t address);
bool lease_is_held(const aimdo_weight *weight);
bool lease_will_write(const aimdo_weight *weight);
/* This thread's newest, so that an operation's is found before a lasting one. */
lease_record *lease_find_own(transfer *engine, const aimdo_weight *weight, uint64_t address);
/* For one that has no record yet. */
int lease_unpin(ring *ring, aimdo_weight *weight, uint64_t address, void *stream);
/* As this thread's. There is room for it. */
void lease_add(transfer *engine, lease_record record);
void lease_remove(transfer *engine, lease_record *record);
/* Removes and unpins it. */
int lease_end(transfer *engine, lease_record *record, void *stream);
/* Ends the leases of its slots. */
void lease_abandon_ring(transfer *engine, const ring *ring);
/* Ends whatever leases the set still has. */
void lease_abandon_set(aimdo_weights *set);

#endif
