/* Leases on a stream that is being captured. Nothing runs then, so nothing is uploaded either.
 *
 * A weight that has room is read at home, where the launch will put it. For any other, the upload
 * into the ring is captured, and depends only on the last reader of its slot. So the graph itself
 * prefetches as far as the ring allows. All of this needs the transfer lock. */
#ifndef AIMDO_RECORDING_H
#define AIMDO_RECORDING_H

#include "transfer/lease_table.h"

/* Returns as aimdo_weight_acquire() does, but makes no record of the lease. */
int64_t recording_pin(aimdo_weight *weight, void *stream, lease_route route);

#endif
