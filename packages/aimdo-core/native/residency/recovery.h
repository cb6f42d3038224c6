/* Raises a watermark again once memory has stayed free.
 *
 * Activations come and go within a pass, so a VBAR grows only by the least that was spare during
 * a whole window. A window is one pass, and doubles each time that growth is soon evicted. A
 * gain far larger than what was wasted does not wait for it: some allocators jitter by a page. */
#ifndef AIMDO_RECOVERY_H
#define AIMDO_RECOVERY_H

#include "aimdo.h"

typedef struct recovery {
    uint64_t least_spare_bytes;        /* in this pass */
    uint64_t window_least_spare_bytes; /* in the window's earlier passes */
    uint64_t pass, window_began;
    uint64_t grew_at, grown_pages, evicted_pages; /* of the growth that is on trial, if any */
    uint64_t wasted_pages;                        /* in the last setback */
    unsigned setbacks;
} recovery;

#define NO_HISTORY                                                                                 \
    ((recovery){.least_spare_bytes = UINT64_MAX, .window_least_spare_bytes = UINT64_MAX})

/* Needs `state`. Notes what is spare now, less `foreign_bytes`, in every VBAR's window. */
void recovery_observe(aimdo_device *device, uint64_t foreign_bytes);
/* After a change of budget, the past says nothing. */
void recovery_restart_all(aimdo_device *device);

#endif
