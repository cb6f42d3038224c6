#include "host/file_guard.h"

#include <string.h>

#include "device/device.h"
#include "host/file_check.h"
#include "host/file_view.h"
#include "host/left_extents.h"

#define QUEUING_POLL_NS 100000U
/* A capture forbids a fence, and cannot end while the writer holds the GIL. */
#define CAPTURE_PATIENCE_NS 5000000000U

bool file_begin_queuing(aimdo_file *file, bool of_copy, aimdo_device *device, void *stream) {
    file->queuing++;
    if (of_copy) return true;
    aimdo_device *first = NULL;
    bool ours = atomic_compare_exchange_strong(&file->uploader, &first, device) || first == device;
    if (ours && !file->copying) {
        file->upload_stream = stream;
        return true;
    }
    file->queuing--;
    return false;
}

void file_end_queuing(aimdo_file *file) { file->queuing--; }

/* The driver goes on reading the pages that it locked, whatever is mapped in their place. */
static bool wait_for_uploads(aimdo_file *file) {
    while (file->queuing) os_sleep_ns(QUEUING_POLL_NS);
    aimdo_device *device = file->uploader;
    if (!file->upload_stream) return true;
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    int code;
    RETRY(code, driver.wait_for_stream(file->upload_stream));
    driver.leave(&device->hardware, &scope);
    return code == DRIVER_OK;
}

int aimdo_file_may_be_read_in_place(aimdo_file *file, aimdo_device *device, int queued) {
    file->readers |= 1ULL << (unsigned)device->hardware.ordinal;
    if (queued) device_note_unpin(device);
    if (file->copying || file->safety != AIMDO_FILE_GUARDED) return false;
    /* The notice may be late. A file that is copied meanwhile passes any check. */
    return !queued || (file_check_unchanged(file) == AIMDO_OK && !file->copying);
}

static bool wait_for_reader(aimdo_device *device, uint64_t deadline_ns) {
    for (;;) {
        driver_scope scope = device_begin_resize(device);
        int status = device_fence_to_evict(device);
        device_end_resize(device, scope);
        if (status != AIMDO_CAPTURING || os_now_ns() > deadline_ns) return status == AIMDO_OK;
        os_sleep_ns(QUEUING_POLL_NS);
    }
}

static bool wait_for_readers(const aimdo_file *file) {
    uint64_t deadline_ns = os_now_ns() + CAPTURE_PATIENCE_NS;
    bool done = true;
    for (unsigned ordinal = 0; ordinal < MAX_DEVICES && done; ordinal++)
        if (file->readers & (1ULL << ordinal))
            done = wait_for_reader(device_find((int)ordinal), deadline_ns);
    return done;
}

/* The check comes last too, since the system lets a writer in at the deadline. */
static void copy_aside(aimdo_file *file, uint64_t deadline_ns) {
    if (file_is_copied(file)) return;
    file->copying = true;
    os_file copy = {-1};
    os_view whole = {file->mapping, file->opened.size, false};
    bool copied = wait_for_uploads(file) && wait_for_readers(file) &&
                  file_check_unchanged(file) == AIMDO_OK &&
                  os_detach_view(whole, file->path, deadline_ns, &copy);
    copied = file_move_views(file, copy, deadline_ns) && copied;
    file->reads++;
    copied = file_check_unchanged(file) == AIMDO_OK && copied;
    if (copied) file->safety = AIMDO_FILE_COPIED;
    if (copy.handle < 0) return;
    /* Others may read through the handle. */
    file->handle_is_of_copy =
        copied && !file->handle_closed && os_file_redirect(file->system, copy);
    os_file_close(copy);
}

static void before_write(void *argument, uint64_t deadline_ns) {
    aimdo_file *file = argument;
    os_lock(&file->lock);
    copy_aside(file, deadline_ns);
    /* The writer may yet leave the bytes alone. */
    if (!file_is_copied(file)) file->safety = AIMDO_FILE_UNGUARDED;
    file->copying = file_is_copied(file);
    os_unlock(&file->lock);
}

void aimdo_file_copy_aside(aimdo_file *file) {
    os_lock(&file->lock);
    if (file->path) copy_aside(file, UINT64_MAX);
    file->copying = file_is_copied(file);
    os_unlock(&file->lock);
    if (file->watch && file_is_copied(file)) os_watch_release(file->watch);
}

void aimdo_file_guard(aimdo_file *file, const char *path) {
    if (os_keeps_writers_out()) {
        file->safety = AIMDO_FILE_GUARDED;
        return;
    }
    if (!aimdo_file_read_only_view(file)) return;
    file->path = file_copy_path(path);
    if (!file->path) return;
    file_note_name(file);
    file->remote = !os_file_is_local(file->system);
    os_lock(&file->lock); /* since the notice may come at once */
    /* A remote file's lease still announces this machine's writers. */
    file->watch = os_watch_start(path, &file->opened, before_write, file);
    if (file->watch && !file->remote) file->safety = AIMDO_FILE_GUARDED;
    os_unlock(&file->lock);
    if (file->safety == AIMDO_FILE_UNGUARDED) os_file_await_tick(&file->opened);
}

void aimdo_file_after_fork(aimdo_file *file) {
    /* The parent's other threads, and its GPU, are not here. */
    memset(&file->lock, 0, sizeof file->lock);
    memset(&file->checking, 0, sizeof file->checking);
    left_extents_after_fork();
    file->queuing = 0;
    file->upload_stream = NULL;
    file->readers = 0;
    if (!file_is_copied(file)) file->safety = AIMDO_FILE_UNGUARDED;
}

int aimdo_file_safety_of(const aimdo_file *file) { return file->safety; }
