/* The thread that works through every queue. It polls, since a doorbell is only a write. */
#include "stand_in.h"

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define POLL_US 100U
#define LONGEST_WAIT_NS 2000000L
#define NS_PER_SECOND 1000000000L

static queue *queues;
static pthread_cond_t interrupt = PTHREAD_COND_INITIALIZER;

void interrupt_raise(void) { pthread_cond_broadcast(&interrupt); }

void interrupt_await(void) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += LONGEST_WAIT_NS;
    until.tv_sec += until.tv_nsec / NS_PER_SECOND;
    until.tv_nsec %= NS_PER_SECOND;
    /* NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions,cert-con36-c,cert-con54-cpp) */
    pthread_cond_timedwait(&interrupt, &gpu_lock, &until);
}

static void *work(void *unused) {
    for (;;) {
        bool advanced = false;
        pthread_mutex_lock(&gpu_lock);
        for (queue *next = queues; next; next = next->next)
            advanced |= *next->read < *next->write && next->step(next);
        if (advanced) interrupt_raise();
        pthread_mutex_unlock(&gpu_lock);
        if (!advanced) usleep(POLL_US);
    }
    return unused;
}

uint32_t queue_create(queue wanted) {
    static uint32_t count;
    pthread_t thread;
    if (!count && pthread_create(&thread, NULL, work, NULL)) gpu_fault("a refusal of its thread");
    queue *added = allocated(sizeof *added);
    *added = wanted;
    added->next = queues;
    queues = added;
    return added->id = ++count;
}

void queue_destroy(uint32_t id) {
    queue **link = &queues;
    while (*link && (*link)->id != id) link = &(*link)->next;
    queue *found = *link;
    if (!found) gpu_fault("the end of queue %u, which does not exist", id);
    *link = found->next;
    free(found);
}
