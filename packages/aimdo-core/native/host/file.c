#include "host/file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Enough for most models. Other files are opened for each read, which is slow on a network. */
#define MAX_HANDLES_KEPT 8
/* Of the process's limit. Only a handle can show that an unguarded file with no name is unchanged.
 */
#define LIMIT_PER_UNGUARDED_HANDLES 4

static atomic_int handles_kept;

int aimdo_file_open(const char *path, aimdo_file **opened) {
    aimdo_file *file = calloc(1, sizeof *file);
    if (!file) return fail(AIMDO_EXHAUSTED, "no host memory to open a file");
    int error = os_file_open(path, &file->system);
    if (!error) {
        error = os_file_describe(file->system, &file->opened);
        if (error) os_file_close(file->system);
    }
    if (error) {
        free(file);
        return fail(AIMDO_FILE_FAILED, "it does not open (system error %d)", error);
    }
    file->checked = file->opened;
    *opened = file;
    return AIMDO_OK;
}

int aimdo_file_join(aimdo_file *const *files, const uint64_t *offsets, const uint64_t *sizes,
                    uint64_t count, aimdo_file **joined) {
    aimdo_file *file = calloc(1, sizeof *file);
    file_run *runs = calloc(count, sizeof *runs);
    if (!file || !runs) {
        free(file);
        free(runs);
        return fail(AIMDO_EXHAUSTED, "no host memory to join files");
    }
    for (uint64_t i = 0; i < count; i++) {
        runs[i] = (file_run){files[i], offsets[i], sizes[i]};
        file->opened.size += sizes[i];
    }
    file->runs = runs;
    file->run_count = count;
    *joined = file;
    return AIMDO_OK;
}

uint64_t aimdo_file_size(const aimdo_file *file) { return file->opened.size; }

int64_t aimdo_file_handle(const aimdo_file *file) { return file->system.handle; }

char *file_copy_path(const char *path) {
    size_t size = strlen(path) + 1;
    char *copy = malloc(size);
    return copy ? memcpy(copy, path, size) : NULL;
}

static bool open_if_same(const aimdo_file *file, const char *path, os_file *system) {
    if (os_file_open(path, system)) return false;
    os_file_state now;
    bool same = !os_file_describe(*system, &now) && os_same_file(&now, &file->opened);
    if (!same) os_file_close(*system);
    return same;
}

bool file_acquire_handle(const aimdo_file *file, os_file *system) {
    *system = file->system;
    if (!file->handle_closed || open_if_same(file, file->path, system)) return true;
    char renamed[OS_PATH_BYTES];
    return os_mapped_path(file->mapping, file->opened.size, renamed) &&
           open_if_same(file, renamed, system);
}

void file_release_handle(const aimdo_file *file, os_file system) {
    if (file->handle_closed) os_file_close(system);
}

static int read_handle(os_file system, uint64_t offset, uint64_t size, void *destination) {
    int failures = 0;
    for (uint64_t done = 0; done < size;) {
        uint64_t count = size - done;
        int error = os_file_read(system, offset + done, (char *)destination + done, &count);
        if (error && ++failures < DRIVER_TRIES) continue; /* network mounts fail now and then */
        if (error) return fail(AIMDO_FILE_FAILED, "reading failed (system error %d)", error);
        if (!count) return fail(AIMDO_FILE_FAILED, "it ends before byte %" PRIu64, offset + done);
        done += count;
    }
    return AIMDO_OK;
}

static int read_one(aimdo_file *file, uint64_t offset, uint64_t size, void *destination) {
    os_file system;
    if (!file_is_copied(file) && file_acquire_handle(file, &system)) {
        int status = read_handle(system, offset, size, destination);
        file_release_handle(file, system);
        file->reads++;
        if (!file_is_copied(file)) return status; /* or the writer may have overtaken us */
    }
    bool inside = offset <= file->opened.size && size <= file->opened.size - offset;
    if (inside && os_copy_mapped(destination, (const char *)file->mapping + offset, size))
        return AIMDO_OK;
    return fail(AIMDO_FILE_FAILED, "it ends before byte %" PRIu64, offset + size);
}

int file_read(aimdo_file *file, uint64_t offset, uint64_t size, void *destination) {
    if (!file->runs) return read_one(file, offset, size, destination);
    int status = AIMDO_OK;
    uint64_t begin = 0;
    for (uint64_t i = 0; i < file->run_count && status == AIMDO_OK; i++) {
        file_run run = file->runs[i];
        uint64_t first = offset > begin ? offset : begin;
        uint64_t end = offset + size < begin + run.size ? offset + size : begin + run.size;
        if (first < end)
            status = read_one(run.file, run.offset + first - begin, end - first,
                              (char *)destination + (first - offset));
        begin += run.size;
    }
    return status;
}

void file_uncache(const aimdo_file *file, uint64_t offset, uint64_t size) {
    os_file system;
    if (file->runs || !file_acquire_handle(file, &system)) return;
    os_file_uncache(system, offset, size);
    file_release_handle(file, system);
}

void *file_map(aimdo_file *file, uint64_t offset, uint64_t size) {
    os_file system;
    if (file_is_copied(file) || !file_acquire_handle(file, &system))
        return os_map_again((char *)file->mapping + offset, size);
    void *mapped = os_map_shared(system, offset, size);
    file->reads++;
    file_release_handle(file, system);
    return mapped;
}

void *aimdo_file_read_only_view(aimdo_file *file) {
    os_lock(&file->lock);
    if (!file->mapping && !file->path)
        file->mapping = os_map_shared(file->system, 0, file->opened.size);
    void *view = file->mapping;
    os_unlock(&file->lock);
    return view;
}

int aimdo_file_page_out_view(aimdo_file *file) {
    void *view = aimdo_file_read_only_view(file);
    return view && os_page_out_mapping(view, file->opened.size);
}

void aimdo_file_spare_handle(aimdo_file *file) {
    if (!file->path) return; /* no mapping holds it */
    uint64_t most = file->safety == AIMDO_FILE_UNGUARDED
                        ? os_allow_more_files(0) / LIMIT_PER_UNGUARDED_HANDLES
                        : MAX_HANDLES_KEPT;
    os_lock(&file->lock);
    file->handle_counted = (uint64_t)handles_kept < most;
    handles_kept += file->handle_counted;
    file->handle_closed = !file->handle_counted;
    if (file->handle_closed) os_file_close(file->system);
    os_unlock(&file->lock);
}

void aimdo_file_close(aimdo_file *file) {
    if (file->watch) os_watch_end(file->watch);
    if (file->mapping) os_unmap(file->mapping, file->opened.size);
    if (!file->handle_closed && !file->runs) os_file_close(file->system);
    free(file->runs);
    handles_kept -= file->handle_counted;
    free(file->path);
    free(file->checked_name);
    free(file);
}
