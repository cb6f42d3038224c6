#include "host/file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "host/left_extents.h"

/* Enough for most models. Other files are opened for each read, which is slow on a network. */
#define MAX_HANDLES_KEPT 8
/* Of the process's limit. Only a handle can show that an unguarded file with no name is unchanged.
 */
#define LIMIT_PER_UNGUARDED_HANDLES 4
/* From here on, sixteen readers keep a disk near its rate. */
#define LONG_RUN_BYTES (256U << 10U)

static atomic_int handles_kept;
static _Atomic uint64_t disk_bytes;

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
    file->first_number = left_extents_number(file->opened.size);
    *opened = file;
    return AIMDO_OK;
}

int aimdo_file_join(aimdo_file *const *files, const uint64_t *offsets, const uint64_t *sizes,
                    uint64_t count, aimdo_file **joined) {
    aimdo_file *file = calloc(1, sizeof *file);
    joined_run *runs = calloc(count, sizeof *runs);
    if (!file || !runs) {
        free(file);
        free(runs);
        return fail(AIMDO_EXHAUSTED, "no host memory to join files");
    }
    for (uint64_t i = 0; i < count; i++) {
        runs[i] = (joined_run){{files[i], offsets[i], sizes[i]}, file->opened.size};
        file->opened.size += sizes[i];
    }
    file->runs = runs;
    file->run_count = count;
    file->first_number = left_extents_number(file->opened.size);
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

bool file_has_short_runs(const aimdo_file *file) {
    return file->opened.size < file->run_count * LONG_RUN_BYTES;
}

file_run file_first_run(aimdo_file *file, uint64_t offset, uint64_t size) {
    if (!file->runs) return (file_run){file, offset, size};
    if (offset >= file->opened.size) return (file_run){0};
    uint64_t low = 0;
    for (uint64_t high = file->run_count; high - low > 1;) {
        uint64_t middle = (low + high) / 2;
        *(file->runs[middle].begin <= offset ? &low : &high) = middle;
    }
    file_run run = file->runs[low].run;
    offset -= file->runs[low].begin;
    return (file_run){run.file, run.offset + offset, least(size, run.size - offset)};
}

int file_read(aimdo_file *file, uint64_t offset, uint64_t size, void *destination) {
    int status = AIMDO_OK;
    for (uint64_t done = 0; done < size && status == AIMDO_OK;) {
        file_run run = file_first_run(file, offset + done, size - done);
        if (!run.file)
            return fail(AIMDO_FILE_FAILED, "it ends before byte %" PRIu64, offset + done);
        status = read_one(run.file, run.offset, run.size, (char *)destination + done);
        done += run.size;
    }
    return status;
}

/* The file may end within the last sector. */
static bool read_sectors(os_file system, file_run run, file_caching caching, char *sectors) {
    uint64_t lead = run.offset % OS_DIRECT_ALIGNMENT;
    uint64_t count = round_up(lead + run.size, OS_DIRECT_ALIGNMENT);
    bool direct = caching == CACHE_NOTHING && !os_file_is_cached(system, run.offset, run.size);
    int error = (direct ? os_file_read_direct : os_file_read_exactly)(system, run.offset - lead,
                                                                      sectors, &count);
    return !error && count >= lead + run.size;
}

int file_read_sectors(file_run run, file_caching caching, char *sectors, bool *refused) {
    aimdo_file *file = run.file;
    os_file system;
    bool tried = !file_is_copied(file) && file_acquire_handle(file, &system);
    if (tried) {
        bool done = read_sectors(system, run, caching, sectors);
        file_release_handle(file, system);
        file->reads++;
        if (done && !file_is_copied(file)) return AIMDO_OK; /* or a writer may have overtaken us */
    }
    int status = read_one(file, run.offset, run.size, sectors + (run.offset % OS_DIRECT_ALIGNMENT));
    *refused = tried && status == AIMDO_OK && !file_is_copied(file);
    return status;
}

void file_count_disk_reads(uint64_t bytes_before) {
    disk_bytes += os_thread_disk_bytes() - bytes_before;
}

uint64_t aimdo_disk_bytes(void) { return disk_bytes; }

static void uncache_run(file_run run) {
    os_file system;
    if (!run.file || !file_acquire_handle(run.file, &system)) return;
    os_file_uncache(system, run.offset, run.size);
    file_release_handle(run.file, system);
}

/* The system drops only whole pages, so runs that lie among each other go together. */
void file_uncache(aimdo_file *file, uint64_t offset, uint64_t size) {
    file_run hull = file_first_run(file, offset, size);
    for (uint64_t done = hull.size; done < size;) {
        file_run run = file_first_run(file, offset + done, size - done);
        if (!run.file) break;
        done += run.size;
        uint64_t begin = least(hull.offset, run.offset);
        uint64_t end = greatest(hull.offset + hull.size, run.offset + run.size);
        bool is_near =
            run.file == hull.file && end - begin <= hull.size + run.size + LONG_RUN_BYTES;
        if (!is_near) uncache_run(hull);
        hull = is_near ? (file_run){run.file, begin, end - begin} : run;
    }
    uncache_run(hull);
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
    left_extents_forget(file->first_number, file->opened.size);
    if (file->watch) os_watch_end(file->watch);
    if (file->mapping) os_unmap(file->mapping, file->opened.size);
    if (!file->handle_closed && !file->runs) os_file_close(file->system);
    free(file->runs);
    handles_kept -= file->handle_counted;
    free(file->path);
    free(file->checked_name);
    free(file);
}
