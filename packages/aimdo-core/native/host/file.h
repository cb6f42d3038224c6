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
    const aimdo_file *file; /* which is not a joined one */
    uint64_t offset, size;
} file_run;

struct aimdo_file {
    /* A joined file has these and a size, and nothing else. */
    file_run *runs;
    uint64_t run_count;

    os_file system;
    os_file_state opened;
    bool handle_closed, handle_counted;
    os_mutex lock; /* guards `views`, and is held while they are copied */
    os_views views;
    bool views_lent; /* they are the caller's, and nothing is read through this object */

    /* The guard's. */
    char *path;
    os_watch *watch;
    atomic_int safety;
    atomic_bool copying;
    atomic_int queuing;               /* threads, of uploads straight from its pages */
    _Atomic(aimdo_device *) uploader; /* where those go */
    _Atomic(void *) upload_stream;
};

static inline bool file_is_copied(const aimdo_file *file) {
    return file->safety == AIMDO_FILE_COPIED;
}

/* Fails if its size or its time of writing has changed, and it was not copied first. */
int file_check_unchanged(const aimdo_file *file);
/* Reads all that is asked for, but does not make that check. */
int file_read(const aimdo_file *file, uint64_t offset, uint64_t size, void *destination);
void file_uncache(const aimdo_file *file, uint64_t offset, uint64_t size);
/* A shared mapping, for the caller to unmap; or NULL. It does not follow the bytes to a copy. */
void *file_map(const aimdo_file *file, uint64_t offset, uint64_t size);

#endif
