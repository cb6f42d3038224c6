/* A file whose bytes are taken to be as they were when it was opened.
 *
 * The CPU only ever reads it by system call, which fails where a mapping would end the process. */
#ifndef AIMDO_FILE_H
#define AIMDO_FILE_H

#include "base/os.h"
#include "base/status.h"

struct aimdo_file {
    os_file system;
    os_file_state opened;
    os_mutex lock; /* guards `view` */
    void *view, *read_only_view;
};

/* Fails if its size or its time of writing has changed. */
int file_check_unchanged(const aimdo_file *file);
/* Reads all that is asked for, but does not make that check. */
int file_read(const aimdo_file *file, uint64_t offset, uint64_t size, void *destination);

#endif
