/* The live allocations that the hooks have seen, on devices that have a process limit.
 * Its lock comes just before a device's `state`. */
#ifndef AIMDO_LEDGER_H
#define AIMDO_LEDGER_H

#include "device/device.h"

/* Whether that much more would take the process over its limit, while we have pages to give. */
bool ledger_would_overflow(aimdo_device *device, uint64_t size);
/* Counts bytes that are about to be allocated, or with a negative size no longer. */
void ledger_expect(aimdo_device *device, int64_t size);
void ledger_add(aimdo_device *device, uint64_t address, uint64_t size);
/* Call before the memory is freed, since its address may then be given out again. */
void ledger_remove(uint64_t address);

#endif
