/* Shares a device with other aimdo processes, which would otherwise never give each other room.
 *
 * Each has an entry in a small table of shared memory, where it says what it holds and lacks. One
 * that holds more than an even share leaves room for one that lacks some. The table is only
 * advice: no lock spans processes, and whatever is in it can cost only time. */
#ifndef AIMDO_NEIGHBOURS_H
#define AIMDO_NEIGHBOURS_H

#include "device/device.h"

/* How long to wait for them to leave room, and how often to look. */
#define NEIGHBOURS_PATIENCE_NS 2000000000ULL
#define NEIGHBOURS_NAP_NS 5000000U

/* These two need `resize` and `state`. The first returns the bytes to leave free for them. */
uint64_t neighbours_consult(aimdo_device *device);
void neighbours_note_held(const aimdo_device *device);

bool neighbours_joined(const aimdo_device *device);
/* Needs `resize`, and to have joined. */
uint64_t neighbours_held_bytes(const aimdo_device *device);

#endif
