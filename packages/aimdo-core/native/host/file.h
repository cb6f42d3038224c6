/* A file whose bytes are taken to be as they were when it was opened.
 *
 * We only ever read it by system call, which fails where a mapping would end the process. Once it
 * is guarded, a mapping holds it, so that it needs neither a handle nor a name. */
#ifndef AIMDO_FILE_H
#define AIMDO_FILE_H

#include <stdatomic.h>

#include "base/os.h"
#include "base/status.h"

typedef struct {
    aimdo_file *file; /* which is not a joined one */
    uint64_t offset, size;
} file_run;

/* What a read may bring into the system's cache. */
typedef enum file_caching {
    CACHE_FREELY,
    CACHE_EXACTLY, /* RAM is short, and whatever else came would push out what must stay */
    CACHE_NOTHING
} file_caching;

typedef struct {
    file_run run;
    uint64_t begin; /* in the joined file */
} joined_run;

struct aimdo_file {
    /* A joined file has these three and a size, and nothing else. */
    joined_run *runs;
    uint64_t run_count;
    uint64_t first_number; /* see left_extents.h */

    os_file system;
    os_file_state opened;
    bool handle_closed, handle_counted;
    os_mutex lock; /* guards these three, and is held while they are copied */
    void *mapping; /* shared, and of all of it */
    aimdo_file_view *views;
    bool handle_is_of_copy;

    /* How it looked when it was last known to hold its bytes. */
    os_mutex checking;
    os_file_state checked;
    char *checked_name;
    atomic_bool overwritten;
    bool remote;
    _Atomic(uint64_t) reads, reads_checked;

    /* The guard's. */
    char *path;
    os_watch *watch;
    atomic_int safety;
    atomic_bool copying;
    atomic_int queuing;               /* threads, of uploads straight from its pages */
    _Atomic(aimdo_device *) uploader; /* where those go */
    _Atomic(void *) upload_stream;
    _Atomic(uint64_t) readers; /* a bit for each device that reads its pages on any stream */
};

static inline bool file_is_copied(const aimdo_file *file) {
    return file->safety == AIMDO_FILE_COPIED;
}

/* As when rows are put in another order. Reading each past the cache would take far longer. */
bool file_has_short_runs(const aimdo_file *file);
char *file_copy_path(const char *path); /* strdup, which C11 lacks */
/* Reads all that is asked for, but makes no `file_check_unchanged`. */
int file_read(aimdo_file *file, uint64_t offset, uint64_t size, void *destination);
/* The first run of those bytes, which is all of them unless the file is a joined one. */
file_run file_first_run(aimdo_file *file, uint64_t offset, uint64_t size);
/* As `file_read`, for the last two kinds of caching. Reads the whole sectors that hold the run to
 * `sectors`, which is aligned. Sets `refused` if the system would only read it in the usual way. */
int file_read_sectors(file_run run, file_caching caching, char *sectors, bool *refused);
/* Adds what this thread has read from disks since os_thread_disk_bytes() gave that. */
void file_count_disk_reads(uint64_t bytes_before);
/* A handle of the original, until `file_release_handle`. False if it has neither one nor a name. */
bool file_acquire_handle(const aimdo_file *file, os_file *system);
void file_release_handle(const aimdo_file *file, os_file system);
void file_uncache(aimdo_file *file, uint64_t offset, uint64_t size);
/* A shared mapping, for the caller to unmap; or NULL. It does not follow the bytes to a copy. */
void *file_map(aimdo_file *file, uint64_t offset, uint64_t size);

#endif
