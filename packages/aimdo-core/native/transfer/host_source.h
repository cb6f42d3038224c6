/* Bytes on the host that are to be uploaded or copied. */
#ifndef AIMDO_HOST_SOURCE_H
#define AIMDO_HOST_SOURCE_H

#include "host/file.h"

/* In memory, or else in a file. */
typedef struct host_source {
    const char *address;
    uint64_t size;
    aimdo_file *file;
    uint64_t file_offset;
    bool cold;            /* what is read need not stay in the system's cache */
    file_caching caching; /* for uploads */
} host_source;

/* All of it, on the thread pool. It makes no `file_check_unchanged`. */
int host_source_read(const host_source *source, void *destination);

#endif
