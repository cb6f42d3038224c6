/* Page-locks the host memory of weights that stream, where it lies.
 *
 * Only the whole OS pages inside a weight are locked. Its first and last pages may be shared with
 * other allocations, and drivers reject a copy that starts in a locked span and runs out of it.
 * A weight in a file gets a mapping of its own, which locks the page cache and shares no address.
 */
#ifndef AIMDO_PAGELOCK_H
#define AIMDO_PAGELOCK_H

#include "transfer/transfer.h"

void pagelock_weight(aimdo_weight *weight);
/* The same. Returns whether an upload then reads nothing but page-locked memory. */
bool pagelock_whole(aimdo_weight *weight);
/* Unlocking waits for the uploads. */
int pagelock_release(aimdo_weight *weight);

#endif
