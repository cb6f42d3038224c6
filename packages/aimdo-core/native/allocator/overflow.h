/* Serves torch's allocations from page-locked RAM, which kernels reach as they reach VRAM.
 *
 * So an allocation does not fail in the middle of an operator, which could neither be run again nor
 * be trusted to pick the same kernel. Hooks call this, so it takes no transfer lock. */
#ifndef AIMDO_OVERFLOW_H
#define AIMDO_OVERFLOW_H

#include "allocator/allocation.h"
#include "device/device.h"

/* Whether this thread's request may go to RAM. */
bool overflow_is_allowed(aimdo_device *device, const allocation *request);
/* Whether Python has asked for this one to be in RAM. True once for each time that it asks. */
bool overflow_is_asked(void);
/* For what it asked. False if RAM has no room. */
bool overflow_lend(aimdo_device *device, const allocation *request);
/* The same for want of VRAM. From then on, the thread's operators are watched. */
bool overflow_rescue(aimdo_device *device, const allocation *request);
/* False if that was not lent. */
bool overflow_take_back(uint64_t address);
/* The host's address for those bytes, or NULL unless they all lie in one allocation in RAM. */
void *overflow_locate(aimdo_device *device, uint64_t address, uint64_t size);

#endif
