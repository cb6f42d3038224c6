/* Changes to one weight of a live set, which leave the others as they are.
 *
 * None of them fences, but to free a page-locked copy. Queued kernels may still read a home that is
 * to get other bytes, so the lease that next fills it fences, and that one fence serves every
 * change before it. */
#ifndef AIMDO_CHANGES_H
#define AIMDO_CHANGES_H

#include "transfer/weight.h"

/* These need the transfer lock. */
int check_home(const aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Fills the place at `index`, which is vacant or just past the last. The weight is still closed. */
int weight_register(aimdo_weights *set, uint64_t index, const aimdo_weight_spec *spec);
/* Refuses further leases, and lets go of its host memory. May be repeated. */
int weight_close(aimdo_weight *weight);

#endif
