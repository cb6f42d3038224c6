/* Threads that share out host work on a span of bytes. They never touch a device. */
#ifndef AIMDO_THREAD_POOL_H
#define AIMDO_THREAD_POOL_H

#include <stdbool.h>
#include <stdint.h>

/* All zeros is a job that has finished. */
typedef struct thread_pool_job {
    bool (*work)(const struct thread_pool_job *job, uint64_t begin, uint64_t size);
    char *memory;
    const void *context;
    uint64_t size;
    /* The pool's own. */
    uint64_t taken_bytes, done_bytes;
    bool failed;
    struct thread_pool_job *next;
} thread_pool_job;

void thread_pool_start(thread_pool_job *job);
/* The caller works too, so no thread need have started. False if the work failed on any piece. */
bool thread_pool_finish(thread_pool_job *job);

#endif
