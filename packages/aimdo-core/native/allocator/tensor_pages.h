/* VRAM for large tensors while memory is short, in pages that go from one tensor to the next.
 *
 * The driver takes about 5 ms for each GB that is freed and allocated again, which a full card
 * needs for every other operator: it made a video model half as slow again. All that is served from
 * here is for one stream, so reuse needs no fence. All here but the last needs `resize`. */
#ifndef AIMDO_TENSOR_PAGES_H
#define AIMDO_TENSOR_PAGES_H

#include "device/device.h"

/* Whether Python has vouched for this thread's stream, and that size is worth whole pages. */
bool tensor_pages_serve(const aimdo_device *device, uint64_t size);
/* Takes at most `room_bytes` more from the driver, and as little as it can beyond `spare_bytes`.
 * Returns the address, or 0. `stream` is that of a stream-ordered allocation. */
uint64_t tensor_pages_take(aimdo_device *device, uint64_t size, int64_t spare_bytes,
                           int64_t room_bytes, const void *const *stream);
uint64_t tensor_pages_idle_bytes(const aimdo_device *device);
/* Gives the driver that much of what is idle, if there is so much. Fences. */
void tensor_pages_shed(aimdo_device *device, uint64_t bytes);
/* False if that is not ours. `is_watched` says whether more operators of the pass may follow. */
bool tensor_pages_take_back(aimdo_device *device, uint64_t address, const void *stream,
                            bool is_watched);

#endif
