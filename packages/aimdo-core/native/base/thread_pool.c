#include "base/thread_pool.h"

#include "base/os.h"
#include "base/status.h"

/* Reading from the page cache goes on gaining up to here. */
#define MAX_HANDS 16
#define PIECE_BYTES (2U << 20U)

static os_mutex lock;
static os_cond job_arrived, job_done;
static thread_pool_job *jobs; /* with pieces left, the newest first */
static uint64_t thread_count;

/* Drops the lock meanwhile. */
static void do_piece(thread_pool_job *job) {
    uint64_t begin = job->taken_bytes;
    uint64_t size = least(PIECE_BYTES, job->size - begin);
    job->taken_bytes += size;
    if (job->taken_bytes == job->size) {
        thread_pool_job **link = &jobs;
        while (*link && *link != job) link = &(*link)->next;
        *link = job->next;
    }
    os_unlock(&lock);
    bool done = job->work(job, begin, size);
    os_lock(&lock);
    job->failed = job->failed || !done;
    job->done_bytes += size;
    if (job->done_bytes == job->size) os_wake_all(&job_done);
}

static void work(void *unused) {
    (void)unused;
    os_lock(&lock);
    for (;;) {
        while (!jobs) os_wait(&job_arrived, &lock);
        do_piece(jobs);
    }
}

void thread_pool_start(thread_pool_job *job) {
    if (!job->size) return;
    os_lock(&lock);
    job->next = jobs;
    jobs = job;
    if (job->size > PIECE_BYTES) {
        uint64_t wanted = least(os_cpu_count(), MAX_HANDS) - 1;
        while (thread_count < wanted && os_thread_start(work, NULL)) thread_count++;
        os_wake_all(&job_arrived);
    }
    os_unlock(&lock);
}

bool thread_pool_finish(thread_pool_job *job) {
    os_lock(&lock);
    while (job->taken_bytes < job->size) do_piece(job);
    while (job->done_bytes < job->size) os_wait(&job_done, &lock);
    os_unlock(&lock);
    return !job->failed;
}
