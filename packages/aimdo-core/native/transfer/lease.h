/* Gets a weight onto the device for one use, and prefetches the ones after it.
 *
 * In order of preference, a weight is read from its home in the VBAR, from the ring, or from its
 * home backed by force. The last serves what the ring cannot hold, at the price of a fence. */
#ifndef AIMDO_LEASE_H
#define AIMDO_LEASE_H

#include "aimdo.h"

/* Ends whatever leases the set still has. */
void lease_abandon_set(aimdo_weights *set);

#endif
