/* One weight's uploads, and its home in the VBAR. All of this needs the transfer lock. */
#ifndef AIMDO_HOME_H
#define AIMDO_HOME_H

#include "transfer/transfer.h"

/* Those bytes. `offset` is where the whole would go, and the copy takes over one pin there. */
void weight_upload(aimdo_weight *weight, device_copy *copy, aimdo_vbar *vbar, uint64_t offset,
                   uint64_t begin, uint64_t end);
/* Page-locking costs more than one staged upload, so it waits for the second. */
void weight_note_streaming(aimdo_weight *weight);
/* Makes `stream` wait for the copy, unless it has already arrived. */
int weight_await(aimdo_weight *weight, device_copy *copy, void *stream);

bool home_awaits_fence(const aimdo_weight *weight);
/* As vbar_force(). */
int64_t home_force(aimdo_weight *weight);
/* The home is pinned, and has this signature. Starts an upload, unless it has the weight. */
int home_fill(aimdo_weight *weight, int64_t signature);
int home_unpin(const aimdo_weight *weight);

#endif
