/* Copies between VRAM and tensors in RAM that run beside the kernels, on a stream for each way. */
#ifndef AIMDO_SPILL_COPIES_H
#define AIMDO_SPILL_COPIES_H

#include "device/device.h"

/* As aimdo_spill_copy(), but it waits for no kernel. Returns a status. */
int spill_copy_unordered(aimdo_device *device, const aimdo_move *move);
/* Returns once all have landed. */
int spill_drain_copies(aimdo_device *device);

#endif
