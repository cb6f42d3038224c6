/* Where a mapping waits for the default stream, a model that maps its weights one by one would wait
 * for each layer in turn. So once it has had to wait, it maps all that there is room for. */
#ifndef AIMDO_MAP_AHEAD_H
#define AIMDO_MAP_AHEAD_H

#include "transfer/transfer.h"

/* Both need the transfer lock. Whether giving the weight its home now would wait. */
bool map_would_wait(const aimdo_weight *weight);
/* If so, waits without that lock, and maps ahead. Returns the new scope. */
driver_scope map_ahead(aimdo_weight *weight, driver_scope scope);

#endif
