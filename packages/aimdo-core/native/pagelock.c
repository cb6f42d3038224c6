/* Page-locks the host memory of weights that stream, where it lies.
 *
 * Only the whole OS pages inside a weight are locked. Its first and last pages may be shared with
 * other allocations, and drivers reject a copy that starts in a locked span and runs out of it. */
#include "transfer.h"

void pagelock_weight(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    if (weight->locked.size || weight->lock_refused) return;
    /* The first byte stays outside, so that its owner can still copy the whole weight. */
    uint64_t page_bytes = os_page_bytes();
    uintptr_t begin = round_up((uintptr_t)weight->host.address + 1, page_bytes);
    uintptr_t end = ((uintptr_t)weight->host.address + weight->host.size) / page_bytes * page_bytes;
    if (end <= begin) return;
    uint64_t size = end - begin;
    if (engine->locked_bytes + engine->uploads.planned_bytes + size > engine->pinned_limit_bytes)
        return;

    if (driver.lock_host((void *)begin, size) != DRIVER_OK) {
        weight->lock_refused = true;
        device_notice(engine->device, AIMDO_NOTICE_LOCK_REFUSED);
        return;
    }
    weight->locked = (host_span){(const char *)begin, size};
    weight->set->locked_bytes += size;
    engine->locked_bytes += size;
}

int pagelock_release(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    if (!weight->locked.size || weight->locked_by_owner) return AIMDO_OK;
    int status = upload_drain(&engine->uploads);
    if (status != AIMDO_OK) return status;
    int code;
    RETRY(code, driver.unlock_host((void *)weight->locked.address));
    if (code != DRIVER_OK) return check_driver(code, "unlock host memory");
    weight->set->locked_bytes -= weight->locked.size;
    engine->locked_bytes -= weight->locked.size;
    weight->locked.size = 0;
    return AIMDO_OK;
}
