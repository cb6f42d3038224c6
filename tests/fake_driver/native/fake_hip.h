/* A fake HIP runtime. Where a real one has been seen to behave otherwise, it goes by its version,
 * and tests/drivers/test_hip_behaviour.py holds both to the same. For the rest it has the worst
 * habits of every version that aimdo supports. */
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
/* Without shared virtual memory, registered memory has its address on the device with this bit. */
#define REGISTERED_BIT (1ULL << 62U)
/* Where a copy to or from that address really goes. */
uintptr_t memory_behind(const void *address);
/* For itself, and not on torch's behalf. */
bool plugin_is_calling(void);
/* For one of the real runtime's own switches. */
bool is_switched_off(const char *variable);
/* For calls that do not depend on the current device. */
void any_device_will_do(bool now);
/* Whether this version has been run, or lies between two that have. */
static inline bool is_well_known(void) { return !ON_WINDOWS && release_is(603, 702); }

/* hip_hsa.c */
EXPORT int hsa_amd_vmem_unmap(void *address, size_t size);

/* hip_waits.c */
void await_any_kernel(void);
void await_kernel_on(hipStream_t stream);
void note_event(hipEvent_t event, hipStream_t stream);
bool follows_kernel(hipEvent_t event);

#endif
