/* Weights that kernels write to. One that is written at home stays there, as a dirty range. One
 * that is written in the ring goes back to the host at once, on a stream of its own.
 * Callers have entered the driver and hold the transfer lock. */
#ifndef AIMDO_WRITTEN_H
#define AIMDO_WRITTEN_H

#include "transfer/transfer.h"

/* As a lease that wrote ends, and before it is unpinned. `stream` becomes the last to use it. */
int written_conclude(aimdo_weight *weight, uint64_t address, bool at_home, void **stream);
/* Its home is pinned, and has the true bytes. */
void written_mark_dirty(aimdo_weight *weight);
void written_discard(aimdo_weight *weight);
/* Its home's signature, or 0. One that could not give way is still there, above the watermark. */
int64_t written_pin_if_dirty(aimdo_weight *weight);
/* Whether its bytes are still on their way from the ring. */
bool written_is_under_way(aimdo_weight *weight);
int written_await(aimdo_weight *weight);
/* On success the host has its true bytes. Fences if it is dirty. */
int written_bring_back(aimdo_weight *weight);

#endif
