/* Shares a device with other aimdo processes, which would otherwise never give each other room.
 *
 * Each has a seat in a small table of shared memory, where it says what it holds and lacks. One
 * that holds more than an even share leaves room for one that lacks some. The table is only
 * advice: no lock spans processes, and whatever is in it can cost only time. */
#ifndef AIMDO_NEIGHBOURS_H
#define AIMDO_NEIGHBOURS_H

#include "device/device.h"

/* These two need `resize` and `state`. The first returns the bytes to leave free for them. */
uint64_t neighbours_consult(aimdo_device *device);
void neighbours_note_held(const aimdo_device *device);
/* For an allocation that has failed with nothing left to evict. Needs `resize`. Asks them for the
 * room, and waits a moment. True if it came. */
bool neighbours_make_way(aimdo_device *device, uint64_t size);

#endif
