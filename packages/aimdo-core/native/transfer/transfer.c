#include "transfer/transfer.h"

#include <stdlib.h>

#include "device/hazard.h"
#include "residency/evict.h"

int transfer_create(aimdo_device *device) {
    transfer *self = calloc(1, sizeof *self);
    if (!self) return fail(AIMDO_EXHAUSTED, "no host memory for a transfer engine");
    self->device = self->uploads.device = device;
    self->ring.uploads = &self->uploads;
    int code;
    RETRY(code, driver.create_stream(&self->uploads.stream));
    if (code == DRIVER_OK)
        device->transfer = self;
    else
        free(self);
    return check_driver(code, "create the copy stream");
}

driver_scope transfer_enter(transfer *self) {
    driver_scope scope;
    os_lock(&self->lock);
    driver.enter(&self->device->hardware, &scope);
    return scope;
}

void transfer_leave(transfer *self, driver_scope scope) {
    driver.leave(&self->device->hardware, &scope);
    os_unlock(&self->lock);
}

void transfer_finish_queuing(aimdo_device *device) {
    upload_finish_queuing_all(&device->transfer->uploads);
}

int transfer_fence(transfer *self) {
    driver_scope scope = device_begin_resize(self->device);
    int status = device_fence();
    device_end_resize(self->device, scope);
    if (status == AIMDO_OK) self->fences++;
    return status;
}

int transfer_order(transfer *self, void *later, void *earlier) {
    int code = DRIVER_OK;
    if (!self->handover) RETRY(code, driver.create_event(EVENT_ORDERS_STREAMS, &self->handover));
    if (code == DRIVER_OK) RETRY(code, driver.record_event(self->handover, earlier));
    if (code == DRIVER_OK) RETRY(code, driver.order_after_event(later, self->handover));
    if (code != DRIVER_OK) RETRY(code, driver.wait_for_stream(earlier));
    return check_driver(code, "order two streams");
}

int aimdo_transfer_order(aimdo_device *device, void *later, void *earlier) {
    driver_scope scope = transfer_enter(device->transfer);
    int status = transfer_order(device->transfer, later, earlier);
    transfer_leave(device->transfer, scope);
    return status;
}

void transfer_restart_prefetch(transfer *self) {
    self->prepared = 0;
    self->past_call_end = false;
    ring_mark_mispredicted(&self->ring);
}

int aimdo_transfer_rest(aimdo_device *device) {
    transfer_finish_queuing(device);
    driver_scope scope = device_begin_resize(device);
    int status = evict_scratch(device);
    device_end_resize(device, scope);
    return status;
}

int aimdo_transfer_drain(aimdo_device *device) {
    driver_scope scope = transfer_enter(device->transfer);
    int status = upload_drain(&device->transfer->uploads);
    transfer_leave(device->transfer, scope);
    return status;
}

void aimdo_transfer_describe(aimdo_device *device, aimdo_weights *set, aimdo_transfer_info *info) {
    transfer *self = device->transfer;
    driver_scope scope = transfer_enter(self);
    stall_collect(&self->stalls);
    *info = (aimdo_transfer_info){
        .pinned_host_bytes = set ? set->locked_bytes : self->locked_bytes,
        .uploaded_bytes = set ? set->uploaded_bytes : self->uploaded_bytes,
        .stall_ns = set ? set->stalls.stall_ns : self->stalls.total_ns,
        .repeated_bytes = set ? set->repeated_bytes : 0,
        .resent_bytes = set ? set->resent_bytes : 0,
        .ram_is_short = set && set->ram_is_short,
        .staging_bytes = self->uploads.staging_bytes,
        .ring_bytes = ring_mapped_bytes(&self->ring),
        .lease_count = self->lease_count + hazard_is_held(),
        .leases_granted = self->leases_granted,
        .copy_stream = (uintptr_t)self->uploads.stream,
    };
    transfer_leave(self, scope);
}
