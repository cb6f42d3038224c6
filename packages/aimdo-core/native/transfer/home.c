#include "transfer/home.h"

#include "residency/fault.h"
#include "transfer/locked_copy.h"
#include "transfer/pagelock.h"
#include "transfer/ram_share.h"
#include "transfer/unlocking.h"
#include "transfer/written.h"

static locked_part locked_part_of(const aimdo_weight *weight, uint64_t begin, uint64_t size) {
    if (locked_copy_stands_for_file(weight))
        return (locked_part){locked_copy_on_host(weight) + begin, size, .of_copy = true};
    locked_part locked = size == weight->host.size ? weight->locked : (locked_part){0};
    if (weight->host.file && locked.size)
        locked.address += weight->host.file_offset % OS_MAPPING_ALIGNMENT;
    return locked;
}

void weight_upload(aimdo_weight *weight, device_copy *copy, aimdo_vbar *vbar, uint64_t offset,
                   uint64_t begin, uint64_t end) {
    transfer *engine = weight->set->transfer;
    weight->uploaded = true;
    engine->granted_at_upload = engine->leases_granted;
    aimdo_hazard_revoke(); /* so that the forecast sees every use again */
    if (!weight->last_use && !weight->speculative) {
        weight->speculative = true;
        weight->set->speculative_bytes += weight->host.size;
    }
    host_source source = weight->host;
    source.size = end - begin;
    if (source.file)
        source.file_offset += begin;
    else
        source.address += begin;
    weight->is_only_on_disk = source.file && !ram_share_includes(weight);
    if (source.file && weight->set->ram_is_short)
        source.caching = weight->is_only_on_disk ? CACHE_NOTHING : CACHE_EXACTLY;
    locked_part locked = locked_part_of(weight, begin, source.size);
    weight->set->uploaded_bytes += source.size;
    engine->uploaded_bytes += source.size;
    /* Where the device's memory is RAM, or RAM is short, the cache would be a second copy. */
    source.cold =
        (engine->device->hardware.integrated || weight->is_only_on_disk) && copy == &weight->home;
    uint64_t began = os_now_ns();
    upload_start(&engine->uploads, copy, source, locked, vbar, offset + begin);
    /* With nothing page-locked it is the host that waits, and the device sees no stall. */
    if (!locked.size && !engine->uploads.worker_count)
        stall_add(&engine->stalls, &weight->set->stalls, os_now_ns() - began);
}

void weight_note_streaming(aimdo_weight *weight) {
    bool first_time = !weight->streamed_before;
    weight->streamed_before = true;
    if (first_time) return;
    transfer *engine = weight->set->transfer;
    if (weight->host.file && !ram_share_includes(weight)) {
        device_notice(engine->device, AIMDO_NOTICE_STREAMS_FROM_DISK);
        return;
    }
    /* Locking would read it a few pages at a time, so the workers read it first. */
    if (weight->host.file && weight->is_only_on_disk) return;
    bool was_refused = engine->lock_limits.refused;
    pagelock_weight(weight);
    /* If the file cannot be read, the upload will say so. */
    if (weight->host.file && weight->lock_refused && locked_copy_make(weight))
        locked_copy_fill(weight);
    /* At once, since another thread may be pinning a batch. */
    if (engine->lock_limits.refused && !was_refused) unlock_excess(engine);
}

bool home_awaits_fence(const aimdo_weight *weight) {
    return weight->set->transfer->fences < weight->fences_due;
}

static void upload_home(aimdo_weight *weight, uint64_t begin, uint64_t end) {
    vbar_pin_resident(weight->set->vbar, weight->offset + begin, end - begin);
    weight_upload(weight, &weight->home, weight->set->vbar, weight->offset, begin, end);
}

/* A failure stays in the copy, for whoever awaits it. */
static void upload_stale_parts(aimdo_weight *weight) {
    uint64_t begin = 0;
    uint64_t end = 0;
    for (bool first = true; stale_take(&weight->stale, weight->host.size, &begin, &end);
         first = false) {
        if (!first && upload_finish_queuing(&weight->set->transfer->uploads, &weight->home)) return;
        upload_home(weight, begin, end);
    }
}

int home_fill(aimdo_weight *weight, int64_t signature) {
    if (signature == weight->home.signature) return AIMDO_OK;
    int status = home_awaits_fence(weight) ? transfer_fence(weight->set->transfer) : AIMDO_OK;
    if (status == AIMDO_OK) status = written_await(weight);
    if (status != AIMDO_OK || weight->derived) return status;
    /* A part might run out of the span that we have locked. */
    bool in_parts =
        signature == weight->stale.signature && (!weight->locked.size || weight->locked_by_owner);
    weight->home.signature = signature;
    weight->stale.signature = 0;
    if (in_parts)
        upload_stale_parts(weight);
    else
        upload_home(weight, 0, weight->host.size);
    return AIMDO_OK;
}

int home_unpin(const aimdo_weight *weight) {
    return aimdo_vbar_unpin(weight->set->vbar, weight->offset, weight->size);
}

int64_t home_force(aimdo_weight *weight) {
    upload_finish_queuing_all(&weight->set->transfer->uploads);
    int64_t signature = vbar_force(weight->set->vbar, weight->offset, weight->size);
    if (signature > 0 && !weight->derived) weight_note_streaming(weight);
    return signature;
}

int weight_await(aimdo_weight *weight, device_copy *copy, void *stream) {
    transfer *engine = weight->set->transfer;
    if (!copy->in_flight) return AIMDO_OK;
    if (!upload_is_queuing(&engine->uploads, copy) && copy->code == DRIVER_OK &&
        driver.query_event(copy->ready) == DRIVER_OK) {
        copy->in_flight = false;
        return upload_check_source(copy);
    }
    stall_probe *probe = stall_begin(&engine->stalls, stream);
    int status = upload_finish_queuing(&engine->uploads, copy);
    if (status != AIMDO_OK) return status;
    int code;
    RETRY(code, driver.order_after_event(stream, copy->ready));
    stall_end(&engine->stalls, probe, stream, &weight->set->stalls);
    return code == DRIVER_OK ? upload_check_source(copy) : check_driver(code, "wait for a weight");
}
