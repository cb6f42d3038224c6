/* Page-locked host memory.
 *
 * HIP does not notice when memory is registered twice, so we do. And on versions that we have not
 * run, these calls may invalidate a graph capture, so none is made during one. */
#include "aimdo.h"
#include "base/spans.h"
#include "hip_api.h"

static os_mutex lock;
static spans locked;

int hip_locate_locked(void *address, uint64_t *on_device) {
    void *found = NULL;
    int code = cleared(hip.hipHostGetDevicePointer(&found, address, 0));
    *on_device = (uintptr_t)found;
    return code;
}

static bool is_registered(uintptr_t address) {
    uint64_t on_device = 0;
    return hip_locate_locked((void *)address, &on_device) == DRIVER_OK;
}

static bool overlaps_locked(uintptr_t begin, uintptr_t end) {
    if (spans_find(&locked, begin, end - begin)) return true;
    return is_registered(begin) || is_registered(end - 1); /* by somebody else */
}

int hip_lock_host(void *address, uint64_t size) {
    if (aimdo_capture_active()) return DRIVER_CAPTURING;
    uintptr_t begin = (uintptr_t)address;
    os_lock(&lock);
    int code = overlaps_locked(begin, begin + size) ? DRIVER_ALREADY_LOCKED : DRIVER_OUT_OF_MEMORY;
    if (code != DRIVER_ALREADY_LOCKED && spans_add(&locked, begin, size)) {
        code = cleared(hip.hipHostRegister(address, size, HIP_HOST_PORTABLE));
        if (code != DRIVER_OK) spans_remove(&locked, begin);
    }
    os_unlock(&lock);
    return code;
}

int hip_unlock_host(void *address) {
    if (aimdo_capture_active()) return DRIVER_CAPTURING;
    int code = cleared(hip.hipHostUnregister(address));
    if (code != DRIVER_OK) return code;
    os_lock(&lock);
    spans_remove(&locked, (uintptr_t)address);
    os_unlock(&lock);
    return DRIVER_OK;
}

static int allocate(uint64_t size, void **address, unsigned flags) {
    if (aimdo_capture_active()) return DRIVER_CAPTURING;
    return cleared(hip.hipHostMalloc(address, size, flags));
}

int hip_allocate_locked(uint64_t size, void **address) { return allocate(size, address, 0); }

/* Coarse-grained, as VRAM is. On the default kind, hardware atomics on floats do nothing. */
int hip_allocate_for_tensors(uint64_t size, void **address) {
    return allocate(size, address, HIP_HOST_NON_COHERENT);
}

int hip_free_locked(void *address) {
    return aimdo_capture_active() ? DRIVER_CAPTURING : cleared(hip.hipHostFree(address));
}
