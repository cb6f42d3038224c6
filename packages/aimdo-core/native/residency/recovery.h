/* Raises a watermark again once memory has stayed free.
 *
 * Activations come and go within a pass, so a VBAR grows only by the least that was spare during
 * a whole window. A window is one pass, and doubles each time that growth is soon evicted. A
 * gain far larger than what was wasted does not wait for it: some allocators jitter by a page. */
#ifndef AIMDO_RECOVERY_H
#define AIMDO_RECOVERY_H

#include "residency/page_table.h"

/* These three need `state`. The first notes what is spare now, less `foreign_bytes`, in every
 * VBAR's window. */
void recovery_observe(aimdo_device *device, uint64_t foreign_bytes);
uint64_t recovery_lasting_spare_bytes(const recovery *history);
void recovery_end_pass(aimdo_vbar *vbar, uint64_t bonus_bytes);
/* After a change of budget, the past says nothing. */
void recovery_restart_all(aimdo_device *device);

#endif
