/* A weight's bytes in page-locked memory of the driver's own, which kernels can read too.
 *
 * It serves an embedding of which the device wants only rows, and a graph that streams a weight
 * whose source cannot be locked where it lies. All of this needs the transfer lock. */
#ifndef AIMDO_LOCKED_COPY_H
#define AIMDO_LOCKED_COPY_H

#include "transfer/transfer.h"

/* False if the limit, the RAM or the driver refuses. It is not filled yet. */
bool locked_copy_make(aimdo_weight *weight);
/* Fences if it held other bytes. */
int locked_copy_fill(aimdo_weight *weight);
/* Unless it is leased. Fences. */
int locked_copy_release(aimdo_weight *weight);
/* Those that no graph reads, and others while more than `bytes` are page-locked. */
int locked_copies_release(transfer *engine, uint64_t bytes);

#endif
