/* The versions of HIP whose virtual memory cannot even be tried on Windows. */
#include "../hip_api.h"
#include "aimdo.h"

/* Before it, unmapping any page hits the reservation's first, and the next use of that hangs. */
#define UNMAPS_RIGHTLY_FROM HIP_RELEASE(7, 2)
/* Unmapping crashes if another GPU is visible. Which builds of 7.15 have the fix is not known. */
#define UNMAP_CRASHES_FROM HIP_RELEASE(7, 14)
#define UNMAP_CRASHES_UNTIL HIP_RELEASE(7, 16)

static bool sees_several_gpus(void) {
    int count = 0;
    return cleared(hip.hipGetDeviceCount(&count)) != DRIVER_OK || count > 1;
}

void hip_survey_machine(driver_device *device) {
    if (hip.version < UNMAPS_RIGHTLY_FROM) device->defect = AIMDO_NOTICE_UNMAPS_WRONGLY;
    if (hip.version >= UNMAP_CRASHES_FROM && hip.version < UNMAP_CRASHES_UNTIL &&
        sees_several_gpus())
        device->defect = AIMDO_NOTICE_UNMAP_CRASHES;
}

/* Other programs show in the system's budget. */
uint64_t hip_truly_free_bytes(const driver_device *device, uint64_t reported_bytes) {
    (void)device;
    return reported_bytes;
}
