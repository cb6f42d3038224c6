/* Page-locked host memory.
 *
 * HIP does not notice when memory is registered twice, so we do. And these calls invalidate a
 * graph capture whatever the thread's mode, so none is made during one. */
#include <stdlib.h>

#include "aimdo.h"
#include "hip_api.h"

typedef struct span {
    uintptr_t begin, end;
    struct span *next;
} span;

static os_mutex lock;
static span *spans;

static bool is_registered(uintptr_t address) {
    void *on_device = NULL;
    return cleared(hip.hipHostGetDevicePointer(&on_device, (void *)address, 0)) == DRIVER_OK;
}

static bool overlaps_locked(uintptr_t begin, uintptr_t end) {
    for (const span *ours = spans; ours; ours = ours->next) {
        if (ours->begin < end && begin < ours->end) return true;
    }
    return is_registered(begin) || is_registered(end - 1); /* by somebody else */
}

int hip_lock_host(void *address, uint64_t size) {
    if (aimdo_capture_active()) return DRIVER_CAPTURING;
    span *added = malloc(sizeof *added);
    if (!added) return DRIVER_OUT_OF_MEMORY;
    os_lock(&lock);
    *added = (span){(uintptr_t)address, (uintptr_t)address + size, spans};
    int code = overlaps_locked(added->begin, added->end)
                   ? HIP_ALREADY_LOCKED
                   : cleared(hip.hipHostRegister(address, size, HIP_HOST_PORTABLE));
    if (code == DRIVER_OK)
        spans = added;
    else
        free(added);
    os_unlock(&lock);
    return code;
}

int hip_unlock_host(void *address) {
    if (aimdo_capture_active()) return DRIVER_CAPTURING;
    int code = cleared(hip.hipHostUnregister(address));
    if (code != DRIVER_OK) return code;
    os_lock(&lock);
    span **link = &spans;
    while (*link && (*link)->begin != (uintptr_t)address) link = &(*link)->next;
    span *removed = *link;
    if (removed) *link = removed->next;
    os_unlock(&lock);
    free(removed);
    return DRIVER_OK;
}

int hip_allocate_locked(uint64_t size, void **address) {
    return aimdo_capture_active() ? DRIVER_CAPTURING : cleared(hip.hipHostMalloc(address, size, 0));
}

int hip_free_locked(void *address) {
    return aimdo_capture_active() ? DRIVER_CAPTURING : cleared(hip.hipHostFree(address));
}
