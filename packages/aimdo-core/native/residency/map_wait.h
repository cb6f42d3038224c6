/* A driver whose mappings wait for the default stream would hold `resize`, and with it every hook,
 * for as long as torch's queued kernels run. So that wait comes first, and with no lock held.
 *
 * Another thread may queue more work at any time. That costs time, and nothing else. */
#ifndef AIMDO_MAP_WAIT_H
#define AIMDO_MAP_WAIT_H

#include "device/device.h"

/* Both need `resize`, which keeps a graph capture from beginning. */
bool map_wait_is_due(void);
/* Lets go of it meanwhile, and returns the new scope. */
driver_scope map_wait(aimdo_device *device, driver_scope scope);

#endif
