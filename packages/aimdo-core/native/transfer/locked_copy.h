/* A weight's bytes in page-locked memory of its own, which kernels can read too.
 *
 * It serves a weight that streams from a file which cannot be locked, an embedding of which the
 * device wants only rows, and a graph that streams a weight whose source cannot be locked where it
 * lies. All of this needs the transfer lock. */
#ifndef AIMDO_LOCKED_COPY_H
#define AIMDO_LOCKED_COPY_H

#include "transfer/transfer.h"

/* False if the limit, the RAM or the driver refuses. It is not filled yet. */
bool locked_copy_make(aimdo_weight *weight);
/* The same, but it returns the address at which kernels read it, or 0. */
uint64_t locked_copy_make_for_kernels(aimdo_weight *weight);
/* Fences if it held other bytes. */
int locked_copy_fill(aimdo_weight *weight);
/* Whether uploads read it in place of the weight's file. */
bool locked_copy_stands_for_file(const aimdo_weight *weight);
/* By graphs and by uploads. */
bool locked_copy_is_unread(const aimdo_weight *weight);
/* Unless it is leased. Fences. */
int locked_copy_release(aimdo_weight *weight);

#endif
