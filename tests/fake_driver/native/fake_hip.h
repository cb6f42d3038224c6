/* A fake HIP runtime, with the worst habits of every version that aimdo supports. */
#ifndef AIMDO_FAKE_HIP_H
#define AIMDO_FAKE_HIP_H

#include <hip/hip_runtime_api.h>

#include "fake_driver.h"

#define API EXPORT hipError_t

/* Whether HIP's version is from `first` to `last`, where 7.14 is 714. */
static inline bool release_is(uint64_t first, uint64_t last) {
    return first <= fake_driver.version / 100000 && fake_driver.version / 100000 <= last;
}

/* Every result passes through this. An error sticks to the thread until it is read, and finding
 * one still there is a violation: torch would have raised it. */
hipError_t answer(int code);
/* Whether a write there would be lost, because its mapping is fresh. */
bool loses_writes(const void *address);
/* Where a copy to or from that address really goes. */
uintptr_t memory_behind(const void *address);
/* For itself, and not on torch's behalf. */
bool plugin_is_calling(void);
/* For calls that do not depend on the current device. */
void any_device_will_do(bool now);

#endif
