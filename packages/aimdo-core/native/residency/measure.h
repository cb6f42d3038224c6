/* Keeps the budget's figures current, and tells the neighbours and recovery of each change. */
#ifndef AIMDO_MEASURE_H
#define AIMDO_MEASURE_H

#include "device/device.h"

/* Needs `state`. Counts pages mapped or unmapped, which projects free memory until it is measured.
 */
void measure_charge(aimdo_device *device, int64_t mapped_bytes);

/* Needs `resize`, so that no page of ours moves meanwhile. A failure keeps the projection. */
int measure_budget(aimdo_device *device);
/* The same for a caller that holds no lock. */
void measure_afresh(aimdo_device *device);

/* For an allocation that has failed with nothing left to evict. Needs `resize`. Asks the neighbours
 * for the room, and waits a moment. True if it came. */
bool measure_await_room(aimdo_device *device, uint64_t size);

#endif
