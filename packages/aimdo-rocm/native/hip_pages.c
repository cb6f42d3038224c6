/* Telling a mapping that never was from one that cannot be undone.
 *
 * hipMemMap reports success when it has failed, which shows only as "invalid value" from
 * hipMemSetAccess. Undoing it gives that answer again, but from HIP 7.14 so does any unmap that
 * fails. So it is excused only at an address where the first was seen. */
#include "base/spans.h"
#include "hip_api.h"

static os_mutex lock;
static spans failed_maps;

int hip_enable_page(const driver_device *device, uint64_t address, uint64_t size) {
    hip_access access = {HIP_LOCATION_DEVICE, device->ordinal, HIP_ACCESS_READ_WRITE};
    int code = cleared(hip.hipMemSetAccess(address, size, &access, 1));
    if (code != HIP_INVALID_VALUE) return code;
    os_lock(&lock);
    spans_add(&failed_maps, address, 1);
    os_unlock(&lock);
    return code;
}

int hip_unmap_page(uint64_t address, uint64_t size) {
    uint64_t handle = 0;
    int code = DRIVER_OK;
    /* HIP 6 crashes if nothing is mapped. There the handle is not really retained, so asking for it
     * is a safe way to look first. */
    if (hip.version < HIP_RELEASE(7, 0)) code = hip.hipMemRetainAllocationHandle(&handle, address);
    if (code == DRIVER_OK) code = hip.hipMemUnmap(address, size);
    if (cleared(code) == DRIVER_OK) hip_after_unmap(address, size);
    os_lock(&lock);
    if (code == HIP_INVALID_VALUE && spans_find(&failed_maps, address, 1)) code = DRIVER_OK;
    if (code == DRIVER_OK) spans_remove(&failed_maps, address);
    os_unlock(&lock);
    return code;
}
