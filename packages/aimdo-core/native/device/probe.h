/* Some vGPUs claim a virtual memory API that does not work, so it is tried. */
#ifndef AIMDO_PROBE_H
#define AIMDO_PROBE_H

#include "base/driver.h"

/* Maps, writes and reads two pages, and checks that the first outlasts the second. A device with no
 * page free is taken at its word. */
bool probe_virtual_memory(const driver_device *device, void *stream);

#endif
