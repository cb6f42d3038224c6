/* Raises a watermark again once memory has stayed free.
 *
 * Activations come and go within a pass, so a VBAR grows only by the least that was spare during
 * a whole window. A window is one pass, and doubles each time that growth is soon evicted. */
#ifndef AIMDO_RECOVERY_H
#define AIMDO_RECOVERY_H

#include <stdbool.h>

#include "aimdo.h"

typedef struct recovery {
    uint64_t least_spare_bytes;
    uint64_t pass, window_began, grew_at;
    unsigned setbacks;
    bool evicted; /* since the last pass */
} recovery;

/* Needs `state`. Notes what is spare now, less `foreign_bytes`, in every VBAR's window. */
void recovery_observe(aimdo_device *device, uint64_t foreign_bytes);
/* After a change of budget, the past says nothing. */
void recovery_restart_all(aimdo_device *device);

#endif
