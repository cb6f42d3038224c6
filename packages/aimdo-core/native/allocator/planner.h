/* The hooks' side of the planners. One lock guards them all, since any thread may free. */
#ifndef AIMDO_PLANNER_H
#define AIMDO_PLANNER_H

#include <stdbool.h>

#include "aimdo.h"

/* 1 if a planner has served it, 0 if it is left to the driver, or AIMDO_PAGEOUT_FAILED. */
int planner_allocate(const aimdo_device *device, uint64_t size, const void *stream,
                     uint64_t *address);
/* False if the memory is not a planner's. */
bool planner_free(uint64_t address, void *stream);

#endif
