/* How much VRAM tensors may have while they could spill instead.
 *
 * They get all that weights hold. They do not get the ring, since every weight then streams, nor
 * the last of the headroom: on a full card, launches fail. And Windows would not refuse them, but
 * page whatever it likes. */
#ifndef AIMDO_TENSOR_ROOM_H
#define AIMDO_TENSOR_ROOM_H

#include "allocator/allocation.h"
#include "device/device.h"

/* Makes room for it, or returns false. */
bool tensor_room_secure(aimdo_device *device, const allocation *request);
/* Serves it as tensor_pages.h says, or returns false. */
bool tensor_room_take_pages(aimdo_device *device, const allocation *request);
/* False if that was not served so. */
bool tensor_room_take_back(uint64_t address, const void *stream);

#endif
