#include "transfer/written.h"

#include "device/hazard.h"
#include "residency/vbar.h"

static void *host_of(const aimdo_weight *weight) { return (void *)(uintptr_t)weight->host.address; }

void written_mark_dirty(aimdo_weight *weight) {
    aimdo_vbar *vbar = weight->set->vbar;
    if (weight->dirty.is_dirty) return; /* and stays so, since it is pinned */
    uint64_t address = vbar_address_of(vbar, weight->offset);
    os_lock(&vbar->device->resize);
    dirty_mark(&weight->dirty, vbar, weight->offset, weight->size, address, host_of(weight));
    os_unlock(&vbar->device->resize);
}

void written_discard(aimdo_weight *weight) {
    aimdo_device *device = weight->set->transfer->device;
    if (!weight->dirty.is_dirty) return;
    os_lock(&device->resize);
    dirty_forget(&weight->dirty);
    os_unlock(&device->resize);
}

static int download_now(const aimdo_weight *weight, uint64_t address, void *stream) {
    int code;
    RETRY(code, driver.download(host_of(weight), address, weight->size, stream));
    if (code == DRIVER_OK) RETRY(code, driver.wait_for_stream(stream));
    return check_driver(code, "write a weight back");
}

/* False if the host still has to download it. `stream` becomes the one to do that on. */
static bool queue_download(aimdo_weight *weight, uint64_t address, void **stream) {
    transfer *engine = weight->set->transfer;
    if (weight->locked.size != weight->size) return false; /* the call would wait in any case */
    if (!engine->downloads && driver.create_stream(&engine->downloads)) return false;
    if (!weight->downloaded && driver.create_event(EVENT_ORDERS_STREAMS, &weight->downloaded))
        return false;
    if (transfer_order(engine, engine->downloads, *stream) != AIMDO_OK) return false;
    *stream = engine->downloads;
    if (driver.download(host_of(weight), address, weight->size, *stream) ||
        driver.record_event(weight->downloaded, *stream))
        return false;
    weight->is_downloading = true;
    return true;
}

/* It may have found room at home during a lease in the ring. */
static void outdate_home(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    written_bring_back(weight); /* which is what remains if the download fails */
    written_discard(weight);
    weight->dirty.host_is_blank = false;
    if (weight->home.signature) {
        aimdo_hazard_revoke();
        weight->fences_due = engine->fences + 1;
    }
    upload_finish_queuing(&engine->uploads, &weight->home);
    weight->home.signature = weight->stale.signature = 0;
}

int written_conclude(aimdo_weight *weight, uint64_t address, bool at_home, void **stream) {
    if (weight->closed) return download_now(weight, address, *stream);
    ring_forget(&weight->set->transfer->ring, weight);
    weight->copy_is_current = false;
    if (at_home) {
        written_mark_dirty(weight);
        return AIMDO_OK;
    }
    outdate_home(weight);
    if (queue_download(weight, address, stream)) return AIMDO_OK;
    return download_now(weight, address, *stream);
}

int64_t written_pin_if_dirty(aimdo_weight *weight) {
    if (!weight->dirty.is_dirty) return 0;
    return vbar_pin_resident(weight->set->vbar, weight->offset, weight->size);
}

bool written_is_under_way(aimdo_weight *weight) {
    if (weight->is_downloading && driver.query_event(weight->downloaded) == DRIVER_OK)
        weight->is_downloading = false;
    return weight->is_downloading;
}

int written_await(aimdo_weight *weight) {
    int code = DRIVER_OK;
    if (weight->is_downloading) RETRY(code, driver.wait_for_event(weight->downloaded));
    weight->is_downloading = code != DRIVER_OK;
    return check_driver(code, "write a weight back");
}

int written_bring_back(aimdo_weight *weight) {
    aimdo_device *device = weight->set->transfer->device;
    if (!weight->dirty.is_dirty) return written_await(weight);
    driver_scope scope = device_begin_resize(device);
    int status = device_fence();
    if (status == AIMDO_OK) status = dirty_write_back(&weight->dirty);
    device_end_resize(device, scope);
    return status;
}

int aimdo_weight_bring_back(aimdo_weight *weight) {
    driver_scope scope = transfer_enter(weight->set->transfer);
    int status = written_bring_back(weight);
    transfer_leave(weight->set->transfer, scope);
    return status;
}

void aimdo_weight_discard(aimdo_weight *weight) {
    os_lock(&weight->set->transfer->lock);
    written_discard(weight);
    os_unlock(&weight->set->transfer->lock);
}

int aimdo_weight_is_resident(aimdo_weight *weight) {
    os_lock(&weight->set->transfer->lock);
    bool is_resident = weight_is_resident(weight);
    os_unlock(&weight->set->transfer->lock);
    return is_resident;
}

int aimdo_weight_needs_no_ram(aimdo_weight *weight) {
    os_lock(&weight->set->transfer->lock);
    bool needs_none =
        !weight->dirty.host_is_blank && !weight->locked.size && weight_is_resident(weight);
    os_unlock(&weight->set->transfer->lock);
    return needs_none;
}
