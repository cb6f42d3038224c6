/* Host to device, on one copy stream per device.
 *
 * Page-locked sources are queued at once. Pageable ones and files go through worker threads,
 * which put pieces into page-locked staging; the driver's own path is several times slower.
 * Callers have entered the driver and hold the transfer lock, except where noted. */
#ifndef AIMDO_UPLOAD_H
#define AIMDO_UPLOAD_H

#include "device/device.h"
#include "transfer/host_source.h"

/* Eight read the page cache at about 30 GB/s, which is less than a fast bus carries. */
#define MAX_WORKERS 16
#define SLOTS_PER_WORKER 2

/* The page-locked part of a source, and optionally a locked copy of what lies before it followed
 * by what lies after it. For a file: all of the extent. A weight keeps its mapping here, from an
 * aligned offset, and an upload is given the extent's own start. */
typedef struct locked_part {
    const char *address;
    uint64_t size;
    char *edges;
    bool of_copy; /* its pages are a copy's, which no writer of the file can reach */
} locked_part;

/* One weight's bytes at one place on the device. All zeros is "no copy". */
typedef struct device_copy {
    int64_t signature; /* of the destination when the upload began; 0 if the copy is not valid */
    void *ready;       /* recorded behind the last piece */
    bool in_flight;    /* `ready` has not been seen to complete */
    bool may_be_overtaken; /* until then it reads pages to which a writer may come unannounced */

    /* Guarded by the uploader's lock while `queuing`. */
    bool queuing;
    int code;
    atomic_bool entered_cache; /* although it has no place there */
    host_source source;
    aimdo_vbar *vbar;
    uint64_t offset, destination, taken_bytes, queued_bytes;
    struct device_copy *next;
} device_copy;

typedef struct upload_worker {
    struct uploader *owner;
    os_thread *thread;
    char *slots;
    void *drained[SLOTS_PER_WORKER];
} upload_worker;

typedef struct uploader {
    aimdo_device *device;
    void *stream;
    uint64_t planned_bytes, staging_bytes, piece_bytes;
    void *staging;
    bool staging_refused;
    bool captured; /* its stream only ever is, so every source must last */
    _Atomic uint64_t reading_ns, staging_wait_ns; /* see aimdo_pass */
    unsigned worker_count;
    upload_worker workers[MAX_WORKERS];

    os_mutex lock;
    os_cond work_arrived, copy_queued;
    device_copy *first, *last;
    uint64_t backlog_bytes;
    bool stopping;
} uploader;

/* Takes over one pin on the destination, and drops it once all is queued, when a fence protects
 * it instead. With no VBAR, `offset` is an address. `copy` must not be queuing. */
void upload_start(uploader *uploads, device_copy *copy, host_source source, locked_part locked,
                  aimdo_vbar *vbar, uint64_t offset);
/* Waits until all of it is queued, and needs no lock. On failure the copy is marked as not valid.
 */
int upload_finish_queuing(uploader *uploads, device_copy *copy);
/* The same outcome if its file has changed, so that it may hold other bytes. */
int upload_check_source(device_copy *copy);
bool upload_is_queuing(uploader *uploads, const device_copy *copy);
/* True while the workers have enough to do. */
bool upload_is_backlogged(uploader *uploads);
/* Needs no lock. */
void upload_finish_queuing_all(uploader *uploads);
/* Waits until nothing reads host memory. */
int upload_drain(uploader *uploads);
int upload_resize_staging(uploader *uploads, uint64_t bytes);

#endif
