/* How allocations wait for writable pages to be saved. aimdo.h describes pageouts.
 *
 * Saving needs the GIL, and a hook may hold that, or a lock that its holder wants. So another
 * thread does it, and the hook waits only so long. */
#ifndef AIMDO_PAGEOUT_H
#define AIMDO_PAGEOUT_H

#include "device/device.h"

typedef enum pageout_outcome { PAGEOUT_NOTHING, PAGEOUT_FREED, PAGEOUT_FAILED } pageout_outcome;

typedef struct pageout_tally {
    uint64_t failures, evictions;
} pageout_tally;

/* None of these is called with `state`, nor the last two with `resize`. */

bool pageout_is_due(aimdo_device *device);
/* For polls. Asks for a round if pages were due last time too: until then, whoever made them due
 * is left to see to them, and to hear of a failure. */
void pageout_prompt(aimdo_device *device);
/* A demand takes this before it makes pages due, since a prompted round may get to them first. */
pageout_tally pageout_take_tally(aimdo_device *device);
/* Asks for a round if any page is due, and waits for it. Says what has happened since `before`. */
pageout_outcome pageout_await(aimdo_device *device, pageout_tally before);
/* For a demand that has failed and given its room back. A poll may have made pages due for it. */
void pageout_withdraw(aimdo_device *device);

#endif
