/* Threads that share out host work on a span of bytes. They never touch a device. */
#ifndef AIMDO_CREW_H
#define AIMDO_CREW_H

#include <stdbool.h>
#include <stdint.h>

/* All zeros is a job that has finished. */
typedef struct crew_job {
    bool (*work)(const struct crew_job *job, uint64_t begin, uint64_t size);
    char *memory;
    const void *context;
    uint64_t size;
    /* The crew's own. */
    uint64_t taken_bytes, done_bytes;
    bool failed;
    struct crew_job *next;
} crew_job;

void crew_start(crew_job *job);
/* Lends a hand, so it needs no thread to have started. False if the work failed on any piece. */
bool crew_finish(crew_job *job);

#endif
