#include "transfer/upload.h"

#include "host/file_check.h"
#include "host/file_guard.h"
#include "host/ram_budget.h"
#include "residency/vbar.h"

#include <stdlib.h>
#include <string.h>

/* Under this, a piece costs more to queue than to move. */
#define MIN_PIECE_BYTES 65536U
#define BACKLOG_PER_STAGING 4
#define BOUNCE_BYTES (4U << 20U)
/* Linux caches files in runs of up to this, and drops only whole ones. */
#define CACHE_UNIT_BYTES (2ULL << 20U)
/* In a copy's `code`, beside the driver's. */
#define READ_FAILED (-200)

/* A piece that is read by sectors lies this far into its slot, as it does into its first sector. */
static uint64_t lead_of(host_source source, uint64_t begin) {
    if (source.caching == CACHE_FREELY) return 0;
    return file_first_run(source.file, source.file_offset + begin, 1).offset % OS_DIRECT_ALIGNMENT;
}

static uint64_t piece_at(host_source source, uint64_t begin, uint64_t slot_bytes) {
    uint64_t size = least(slot_bytes - lead_of(source, begin), source.size - begin);
    if (source.caching == CACHE_FREELY) return size;
    return file_first_run(source.file, source.file_offset + begin, size).size;
}

static int read_piece(uploader *uploads, device_copy *copy, uint64_t begin, uint64_t size,
                      char *slot) {
    host_source source = copy->source;
    if (!source.file) {
        memcpy(slot, source.address + begin, size);
        return DRIVER_OK;
    }
    uint64_t offset = source.file_offset + begin;
    uint64_t disk_bytes = os_thread_disk_bytes();
    uint64_t began = os_now_ns();
    bool refused = false;
    int status = source.caching == CACHE_FREELY
                     ? file_read(source.file, offset, size, slot)
                     : file_read_sectors(file_first_run(source.file, offset, size), source.caching,
                                         slot, &refused);
    uploads->reading_ns += os_now_ns() - began;
    file_count_disk_reads(disk_bytes);
    if (refused && source.caching == CACHE_NOTHING) {
        copy->entered_cache = true;
        device_notice(uploads->device, AIMDO_NOTICE_NO_DIRECT_READS);
    }
    return status == AIMDO_OK ? DRIVER_OK : READ_FAILED;
}

static int queue_piece(const uploader *uploads, uint64_t destination, const char *source,
                       uint64_t size) {
    int code = DRIVER_OK;
    if (size) RETRY(code, driver.upload(destination, source, size, uploads->stream));
    return code;
}

/* The slow way, which needs no page-locked memory. */
static int queue_unlocked(uploader *uploads, device_copy *copy, uint64_t begin, uint64_t end) {
    uint64_t slot_bytes =
        least(round_up(end - begin, OS_DIRECT_ALIGNMENT) + OS_DIRECT_ALIGNMENT, BOUNCE_BYTES);
    char *bounce = malloc(slot_bytes + OS_DIRECT_ALIGNMENT);
    if (!bounce) return DRIVER_OUT_OF_MEMORY;
    char *slot = bounce + (-(uintptr_t)bounce % OS_DIRECT_ALIGNMENT);
    int code = DRIVER_OK;
    for (uint64_t size; begin < end && code == DRIVER_OK; begin += size) {
        size = least(end - begin, piece_at(copy->source, begin, slot_bytes));
        code = read_piece(uploads, copy, begin, size, slot);
        if (code == DRIVER_OK)
            code = queue_piece(uploads, copy->destination + begin,
                               slot + lead_of(copy->source, begin), size);
    }
    free(bounce);
    return code;
}

/* On some machines with several GPUs, only copies from page-locked memory fail. */
static int queue_again_unlocked(uploader *uploads, device_copy *copy, uint64_t begin,
                                uint64_t end) {
    int code = queue_unlocked(uploads, copy, begin, end);
    if (code == DRIVER_OK) device_notice(uploads->device, AIMDO_NOTICE_LOCKED_COPY_FAILED);
    return code;
}

/* While RAM is short, its neighbours may have a place there. */
static void uncache(const device_copy *copy) {
    host_source source = copy->source;
    uint64_t unit_bytes =
        source.caching != CACHE_FREELY || copy->entered_cache ? 1 : CACHE_UNIT_BYTES;
    uint64_t begin = source.file_offset / unit_bytes * unit_bytes;
    uint64_t end = round_up(source.file_offset + source.size, unit_bytes);
    file_uncache(source.file, begin, end - begin);
}

/* Runs once every piece has been queued, or has failed. */
static int conclude(const uploader *uploads, const device_copy *copy, int code) {
    if (code == DRIVER_OK) RETRY(code, driver.record_event(copy->ready, uploads->stream));
    if (copy->source.file && (copy->source.cold || copy->entered_cache)) uncache(copy);
    if (copy->vbar) aimdo_vbar_unpin(copy->vbar, copy->offset, copy->source.size);
    return code;
}

static int stage_piece(upload_worker *worker, unsigned slot, device_copy *copy, uint64_t begin,
                       uint64_t size) {
    uploader *uploads = worker->owner;
    char *staged = worker->slots + (slot * uploads->piece_bytes);
    int code;
    uint64_t began = os_now_ns();
    RETRY(code, driver.wait_for_event(worker->drained[slot]));
    uploads->staging_wait_ns += os_now_ns() - began;
    if (code == DRIVER_OK) code = read_piece(uploads, copy, begin, size, staged);
    if (code != DRIVER_OK) return code;
    code = queue_piece(uploads, copy->destination + begin, staged + lead_of(copy->source, begin),
                       size);
    if (code != DRIVER_OK) return queue_again_unlocked(uploads, copy, begin, begin + size);
    RETRY(code, driver.record_event(worker->drained[slot], uploads->stream));
    /* Without the event, only this keeps the slot from being overwritten too soon. */
    return code == DRIVER_OK ? code : driver.wait_for_stream(uploads->stream);
}

static void work(void *argument) {
    upload_worker *worker = argument;
    uploader *uploads = worker->owner;
    driver_scope scope;
    driver.enter(&uploads->device->hardware, &scope);
    os_lock(&uploads->lock);
    for (unsigned turn = 0;; turn++) {
        while (!uploads->first && !uploads->stopping)
            os_wait(&uploads->work_arrived, &uploads->lock);
        device_copy *copy = uploads->first;
        if (!copy) break;
        uint64_t begin = copy->taken_bytes;
        uint64_t size = piece_at(copy->source, begin, uploads->piece_bytes);
        copy->taken_bytes += size;
        if (copy->taken_bytes == copy->source.size) uploads->first = copy->next;

        os_unlock(&uploads->lock);
        int code = stage_piece(worker, turn % SLOTS_PER_WORKER, copy, begin, size);
        os_lock(&uploads->lock);

        if (code != DRIVER_OK) copy->code = code;
        copy->queued_bytes += size;
        if (copy->queued_bytes < copy->source.size) continue;
        code = copy->code;
        os_unlock(&uploads->lock);
        code = conclude(uploads, copy, code);
        os_lock(&uploads->lock);
        copy->code = code;
        copy->queuing = false;
        uploads->backlog_bytes -= copy->source.size;
        os_wake_all(&uploads->copy_queued);
    }
    os_unlock(&uploads->lock);
    driver.leave(&uploads->device->hardware, &scope);
}

static void stop_workers(uploader *uploads) {
    os_lock(&uploads->lock);
    uploads->stopping = true;
    os_wake_all(&uploads->work_arrived);
    os_unlock(&uploads->lock);
    for (unsigned i = 0; i < MAX_WORKERS; i++) {
        upload_worker *worker = &uploads->workers[i];
        if (worker->thread) os_thread_join(worker->thread);
        for (unsigned slot = 0; slot < SLOTS_PER_WORKER; slot++) {
            if (worker->drained[slot]) driver.destroy_event(worker->drained[slot]);
        }
        *worker = (upload_worker){0};
    }
    uploads->stopping = false;
    uploads->worker_count = 0;
}

/* No worker is running. If the driver will not take it, it stays ours until the next try. */
static int free_staging(uploader *uploads) {
    int code = DRIVER_OK;
    if (uploads->staging) RETRY(code, driver.free_locked(uploads->staging));
    if (code != DRIVER_OK) return check_driver(code, "free the staging memory");
    uploads->staging = NULL;
    uploads->staging_bytes = 0;
    return AIMDO_OK;
}

static bool start_worker(uploader *uploads, unsigned index) {
    upload_worker *worker = &uploads->workers[index];
    worker->owner = uploads;
    worker->slots = (char *)uploads->staging + (uploads->piece_bytes * SLOTS_PER_WORKER * index);
    for (unsigned slot = 0; slot < SLOTS_PER_WORKER; slot++) {
        if (driver.create_event(EVENT_BLOCKS_THREAD, &worker->drained[slot])) return false;
    }
    worker->thread = os_thread_start(work, worker);
    return worker->thread != NULL;
}

static bool have_workers(uploader *uploads) {
    if (uploads->worker_count || uploads->staging_refused) return uploads->worker_count > 0;
    uint64_t count = least(least(os_cpu_count(), MAX_WORKERS),
                           uploads->planned_bytes / SLOTS_PER_WORKER / MIN_PIECE_BYTES);
    if (count == 0 || free_staging(uploads) != AIMDO_OK) return false;
    uint64_t slot_count = count * SLOTS_PER_WORKER;
    uploads->piece_bytes = uploads->planned_bytes / slot_count / MIN_PIECE_BYTES * MIN_PIECE_BYTES;
    uint64_t bytes = uploads->piece_bytes * slot_count;
    int code = driver.allocate_locked(bytes, &uploads->staging);
    if (code == DRIVER_CAPTURING) return false;
    if (code == DRIVER_OK) {
        uploads->staging_bytes = bytes;
        while (uploads->worker_count < count && start_worker(uploads, uploads->worker_count))
            uploads->worker_count++;
    }
    if (uploads->worker_count) return true;
    stop_workers(uploads);
    free_staging(uploads);
    uploads->staging_refused = true;
    device_notice(uploads->device, AIMDO_NOTICE_NO_STAGING);
    return false;
}

static void hand_to_workers(uploader *uploads, device_copy *copy) {
    os_lock(&uploads->lock);
    copy->taken_bytes = copy->queued_bytes = 0;
    copy->next = NULL;
    copy->queuing = true;
    *(uploads->first ? &uploads->last->next : &uploads->first) = copy;
    uploads->last = copy;
    uploads->backlog_bytes += copy->source.size;
    os_wake_all(&uploads->work_arrived);
    os_unlock(&uploads->lock);
}

/* A copy may not cross the edge of a locked span, so the ends go separately. A second stream
 * for them would cost 12 ms a FLUX step. */
static int queue_directly(const uploader *uploads, const device_copy *copy, locked_part locked) {
    uint64_t destination = copy->destination;
    const char *source = copy->source.address;
    uint64_t head = locked.size ? (uint64_t)(locked.address - source) : 0;
    uint64_t tail = head + locked.size;
    const char *after = locked.edges ? locked.edges + head : source + tail;
    int code = queue_piece(uploads, destination, locked.edges ? locked.edges : source, head);
    if (code == DRIVER_OK)
        code = queue_piece(uploads, destination + tail, after, copy->source.size - tail);
    if (code == DRIVER_OK)
        code = queue_piece(uploads, destination + head, source + head, locked.size);
    return code;
}

static int queue_whole(uploader *uploads, device_copy *copy, locked_part locked) {
    host_source source = copy->source;
    if (source.file && !locked.size) return queue_unlocked(uploads, copy, 0, source.size);
    int code = source.file ? queue_piece(uploads, copy->destination, locked.address, source.size)
                           : queue_directly(uploads, copy, locked);
    bool again = code && locked.size && !uploads->captured;
    return again ? queue_again_unlocked(uploads, copy, 0, source.size) : code;
}

void upload_start(uploader *uploads, device_copy *copy, host_source source, locked_part locked,
                  aimdo_vbar *vbar, uint64_t offset) {
    copy->source = source;
    copy->vbar = vbar;
    copy->offset = offset;
    copy->destination = vbar ? vbar_address_of(vbar, offset) : offset;
    copy->in_flight = true;
    if (source.file && file_has_short_runs(source.file)) copy->source.caching = CACHE_FREELY;
    copy->entered_cache = source.caching == CACHE_NOTHING && copy->source.caching == CACHE_FREELY;
    int code = DRIVER_OK;
    if (!copy->ready) RETRY(code, driver.create_event(EVENT_ORDERS_STREAMS, &copy->ready));
    copy->code = code;
    bool from_pages =
        source.file && locked.size &&
        file_begin_queuing(source.file, locked.of_copy, uploads->device, uploads->stream);
    copy->may_be_overtaken =
        from_pages && !locked.of_copy && source.file->safety == AIMDO_FILE_UNGUARDED;
    if (source.file && !from_pages) locked = (locked_part){0};
    if (code == DRIVER_OK && locked.size == 0 && have_workers(uploads)) {
        hand_to_workers(uploads, copy);
        return;
    }
    if (code == DRIVER_OK) code = queue_whole(uploads, copy, locked);
    if (from_pages) file_end_queuing(source.file);
    copy->code = conclude(uploads, copy, code);
}

int upload_finish_queuing(uploader *uploads, device_copy *copy) {
    os_lock(&uploads->lock);
    while (copy->queuing) os_wait(&uploads->copy_queued, &uploads->lock);
    os_unlock(&uploads->lock);
    if (copy->code != DRIVER_OK) copy->signature = 0;
    if (copy->code != READ_FAILED) return check_driver(copy->code, "upload a weight");
    int status = upload_check_source(copy);
    return status == AIMDO_OK ? fail(AIMDO_FILE_FAILED, "reading failed") : status;
}

int upload_check_source(device_copy *copy) {
    if (!copy->source.file) return AIMDO_OK;
    int code = DRIVER_OK;
    if (copy->may_be_overtaken && copy->code == DRIVER_OK)
        RETRY(code, driver.wait_for_event(copy->ready));
    int status = check_driver(code, "wait for an upload");
    if (status == AIMDO_OK) status = file_check_unchanged(copy->source.file);
    if (status != AIMDO_OK) copy->signature = 0;
    return status;
}

bool upload_is_queuing(uploader *uploads, const device_copy *copy) {
    os_lock(&uploads->lock);
    bool queuing = copy->queuing;
    os_unlock(&uploads->lock);
    return queuing;
}

bool upload_is_backlogged(uploader *uploads) {
    os_lock(&uploads->lock);
    bool backlogged = uploads->backlog_bytes > BACKLOG_PER_STAGING * uploads->staging_bytes;
    os_unlock(&uploads->lock);
    return backlogged;
}

void upload_finish_queuing_all(uploader *uploads) {
    os_lock(&uploads->lock);
    while (uploads->backlog_bytes) os_wait(&uploads->copy_queued, &uploads->lock);
    os_unlock(&uploads->lock);
}

int upload_drain(uploader *uploads) {
    upload_finish_queuing_all(uploads);
    int code;
    RETRY(code, driver.wait_for_stream(uploads->stream));
    return check_driver(code, "wait for uploads");
}

int upload_resize_staging(uploader *uploads, uint64_t bytes) {
    bool left_over = uploads->staging && !uploads->worker_count;
    if (bytes == uploads->planned_bytes && !left_over) return AIMDO_OK;
    int status = upload_drain(uploads);
    if (status != AIMDO_OK) return status;
    /* Some drivers free nothing during a capture. The next plan will see to it. */
    if (uploads->staging && aimdo_capture_active()) return AIMDO_OK;
    stop_workers(uploads);
    /* It counts from now, so that no copy takes its room before it is needed. */
    ram_count(RAM_NEEDED, (int64_t)bytes - (int64_t)uploads->planned_bytes);
    uploads->planned_bytes = bytes;
    uploads->staging_refused = false;
    return free_staging(uploads);
}
