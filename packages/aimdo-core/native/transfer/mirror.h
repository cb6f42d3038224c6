/* A weight's bytes in page-locked memory of the driver's own, which kernels can read too.
 *
 * It serves a table of which the device wants only rows, and a graph that streams a weight whose
 * source cannot be locked where it lies. All of this needs the transfer lock. */
#ifndef AIMDO_MIRROR_H
#define AIMDO_MIRROR_H

#include "transfer/transfer.h"

/* False if the limit, the RAM or the driver refuses. It is not filled yet. */
bool mirror_make(aimdo_weight *weight);
/* Fences if it held other bytes. */
int mirror_fill(aimdo_weight *weight);
/* Unless it is leased. Fences. */
int mirror_release(aimdo_weight *weight);
/* Those that no graph reads, and others while more than `bytes` are page-locked. */
int mirrors_release(transfer *engine, uint64_t bytes);

#endif
