#include "host/file_guard.h"

#include <stdlib.h>
#include <string.h>

#include "device/device.h"

#define QUEUING_POLL_NS 100000U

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

/* Readers then get an error, where the file's own pages might have ended the process. */
static void lose(aimdo_file *file) {
    file->safety = AIMDO_FILE_LOST;
    os_blank_views(&file->views);
}

static bool is_unchanged(const aimdo_file *file) {
    /* With no handle and no mapping of ours, only the watch can tell. */
    return file->views_lent || file_check_unchanged(file) == AIMDO_OK;
}

static void copy_aside(aimdo_file *file, uint64_t deadline_ns) {
    file->copying = true;
    if (!wait_for_uploads(file) || !is_unchanged(file) ||
        !os_detach_views(&file->views, file->path, deadline_ns))
        return;
    if (is_unchanged(file))
        file->safety = AIMDO_FILE_COPIED;
    else
        lose(file);
}

static void before_write(void *argument, uint64_t deadline_ns) {
    aimdo_file *file = argument;
    os_lock(&file->lock);
    if (file->safety == AIMDO_FILE_GUARDED) copy_aside(file, deadline_ns);
    if (file->safety == AIMDO_FILE_GUARDED) lose(file);
    os_unlock(&file->lock);
}

void aimdo_file_copy_aside(aimdo_file *file) {
    os_lock(&file->lock);
    if (file->path && file->safety == AIMDO_FILE_UNGUARDED) copy_aside(file, UINT64_MAX);
    os_unlock(&file->lock);
}

static void watch(aimdo_file *file, const char *path) {
    file->safety = AIMDO_FILE_GUARDED; /* first, since the notice may come at once */
    file->watch = os_watch_start(path, &file->opened, before_write, file);
    if (!file->watch) file->safety = AIMDO_FILE_UNGUARDED;
}

static bool map_views(aimdo_file *file) {
    if (!aimdo_file_read_only_view(file)) return false;
    file->views.size = file->opened.size;
    file->views.copy_on_write = os_map_closed(file->system, file->views.size);
    file->views.closed = file->views.copy_on_write != NULL;
    return true;
}

void aimdo_file_guard(aimdo_file *file, const char *path, void *mapping, uint64_t size) {
    if (os_keeps_writers_out()) {
        file->safety = AIMDO_FILE_GUARDED;
        return;
    }
    if (!mapping && !map_views(file)) return;
    size_t path_bytes = strlen(path) + 1;
    file->path = malloc(path_bytes);
    if (!file->path) return;
    memcpy(file->path, path, path_bytes);
    file->views_lent = mapping != NULL;
    if (mapping) file->views = (os_views){.copy_on_write = mapping, .size = size};
    watch(file, path);
}

/* Whether the file that we opened has that name. */
static bool look_up(const aimdo_file *file, const char *path, os_file_state *now) {
    os_file system;
    if (os_file_open(path, &system)) return false;
    bool found = !os_file_describe(system, now) && os_same_file(now, &file->opened);
    os_file_close(system);
    return found;
}

void aimdo_file_guard_after_fork(aimdo_file *file) {
    /* The parent's other threads, and its GPU, are not here. */
    memset(&file->lock, 0, sizeof file->lock);
    file->queuing = 0;
    file->upload_stream = NULL;
    if (!file->watch || file->safety != AIMDO_FILE_GUARDED) return;
    os_watch_end(file->watch);
    file->watch = NULL;

    const os_views *views = &file->views;
    char renamed[OS_PATH_BYTES];
    bool named = os_mapped_path(file->views_lent ? views->copy_on_write : views->shared,
                                views->size, renamed);
    const char *path = named ? renamed : file->path;
    os_lock(&file->lock);
    watch(file, path);
    os_file_state now;
    /* A writer may have come since the fork, or be at the door. */
    if (look_up(file, path, &now) && (!file->watch || now.size != file->opened.size ||
                                      now.written_at != file->opened.written_at))
        lose(file);
    os_unlock(&file->lock);
}

const void *aimdo_file_safety_address(const aimdo_file *file) {
    return (const void *)&file->safety;
}
