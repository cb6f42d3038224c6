/* Copies between a caller's file, host memory and device memory. */
#include <stdlib.h>

#include "host/file_check.h"
#include "transfer/transfer.h"

#define BOUNCE_BYTES (16U << 20U)

static aimdo_file file_of(const aimdo_file_span *span) {
    return (aimdo_file){.system = {(intptr_t)span->handle}};
}

static host_source source_of(const aimdo_file_span *span, aimdo_file *file) {
    return (host_source){NULL, span->size, file, span->offset, .cold = span->cold};
}

int aimdo_copy_file_to_host(const aimdo_file_span *source, void *destination) {
    aimdo_file file = file_of(source);
    host_source bytes = source_of(source, &file);
    return host_source_read(&bytes, destination);
}

int aimdo_copy_host_to_file(const aimdo_file_span *destination, const void *source) {
    for (uint64_t done = 0; done < destination->size;) {
        uint64_t count = destination->size - done;
        int error = os_file_write(file_of(destination).system, destination->offset + done,
                                  (const char *)source + done, &count);
        if (error || !count)
            return fail(AIMDO_FILE_FAILED, "writing failed (system error %d)", error);
        done += count;
    }
    return AIMDO_OK;
}

int aimdo_copy_host_to_device(aimdo_device *device, const void *source, uint64_t size,
                              uint64_t destination, void *stream) {
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    int code;
    RETRY(code, driver.upload(destination, source, size, stream));
    int status = check_driver(code, "copy to the device");
    driver.leave(&device->hardware, &scope);
    return status;
}

/* The uploader has a stream of its own, which takes its turn within the caller's. */
static int queue_in_turn(transfer *engine, device_copy *copy, host_source source,
                         uint64_t destination, void *stream) {
    int code;
    RETRY(code, driver.record_event(copy->ready, stream));
    if (code == DRIVER_OK)
        RETRY(code, driver.order_after_event(engine->uploads.stream, copy->ready));
    if (code != DRIVER_OK) return check_driver(code, "order an upload");

    upload_start(&engine->uploads, copy, source, (locked_part){0}, NULL, destination);
    /* Reading may be slow, and every lease needs the lock. */
    os_unlock(&engine->lock);
    int status = upload_finish_queuing(&engine->uploads, copy);
    os_lock(&engine->lock);
    if (status == AIMDO_OK) RETRY(code, driver.order_after_event(stream, copy->ready));
    if (status == AIMDO_OK) status = check_driver(code, "order an upload");
    if (status != AIMDO_OK) upload_drain(&engine->uploads); /* no piece may land later */
    return status;
}

static int upload_in_turn(transfer *engine, host_source source, uint64_t destination,
                          void *stream) {
    os_lock(&engine->callers_lock);
    driver_scope scope = transfer_enter(engine);
    device_copy *copy = &engine->callers_copy;
    int code = DRIVER_OK;
    if (!copy->ready) RETRY(code, driver.create_event(EVENT_ORDERS_STREAMS, &copy->ready));
    int status = check_driver(code, "order an upload");
    if (status == AIMDO_OK) status = queue_in_turn(engine, copy, source, destination, stream);
    transfer_leave(engine, scope);
    os_unlock(&engine->callers_lock);
    return status;
}

int aimdo_copy_file_to_device(aimdo_device *device, const aimdo_file_span *source,
                              uint64_t destination, void *stream) {
    aimdo_file file = file_of(source);
    int error = os_file_describe(file.system, &file.opened);
    if (error) return fail(AIMDO_FILE_FAILED, "it is out of reach (system error %d)", error);
    if (source->offset + source->size > file.opened.size)
        return fail(AIMDO_FILE_FAILED, "it ends too soon");
    return upload_in_turn(device->transfer, source_of(source, &file), destination, stream);
}

int aimdo_copy_pageable_to_device(aimdo_device *device, const void *source, uint64_t size,
                                  uint64_t destination, void *stream) {
    return upload_in_turn(device->transfer, (host_source){source, .size = size}, destination,
                          stream);
}

int aimdo_copy_extent_to_device(aimdo_device *device, aimdo_file *file, uint64_t offset,
                                uint64_t size, uint64_t destination, void *stream) {
    int status =
        upload_in_turn(device->transfer, (host_source){NULL, size, file, .file_offset = offset},
                       destination, stream);
    return status == AIMDO_OK ? file_check_unchanged(file) : status;
}

int aimdo_copy_device_to_file(aimdo_device *device, const aimdo_file_span *destination,
                              uint64_t source, void *stream) {
    char *bounce = malloc(least(destination->size, BOUNCE_BYTES));
    if (!bounce) return fail(AIMDO_EXHAUSTED, "no host memory to copy through");
    int status = AIMDO_OK;
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    for (uint64_t done = 0; done < destination->size && status == AIMDO_OK; done += BOUNCE_BYTES) {
        aimdo_file_span piece = *destination;
        piece.offset += done;
        piece.size = least(destination->size - done, BOUNCE_BYTES);
        int code;
        RETRY(code, driver.download(bounce, source + done, piece.size, stream));
        if (code == DRIVER_OK) RETRY(code, driver.wait_for_stream(stream));
        status = check_driver(code, "copy from the device");
        if (status == AIMDO_OK) status = aimdo_copy_host_to_file(&piece, bounce);
    }
    driver.leave(&device->hardware, &scope);
    free(bounce);
    return status;
}
