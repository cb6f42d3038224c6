/* Catches up with what no hook saw: memory that others took, or a limit that fell. */
#ifndef AIMDO_POLL_H
#define AIMDO_POLL_H

#include "aimdo.h"

/* Measures, evicts down to the budget, and prompts a pageout. The caller holds no lock. */
int poll_device(aimdo_device *device, aimdo_cause cause);

#endif
