/* Threads, the clock and host memory on Linux. */
#define _GNU_SOURCE
#include "base/os.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NS_PER_SECOND 1000000000U
#define UNCOMMITTED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

_Static_assert(sizeof(pthread_mutex_t) <= sizeof(os_mutex), "os_mutex is too small");
_Static_assert(sizeof(pthread_cond_t) <= sizeof(os_cond), "os_cond is too small");

void os_lock(os_mutex *mutex) { pthread_mutex_lock((pthread_mutex_t *)mutex); }

bool os_try_lock(os_mutex *mutex) { return pthread_mutex_trylock((pthread_mutex_t *)mutex) == 0; }

void os_unlock(os_mutex *mutex) { pthread_mutex_unlock((pthread_mutex_t *)mutex); }

void os_wait(os_cond *cond, os_mutex *mutex) {
    pthread_cond_wait((pthread_cond_t *)cond, (pthread_mutex_t *)mutex);
}

void os_wait_at_most(os_cond *cond, os_mutex *mutex, uint64_t duration_ns) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    duration_ns += (uint64_t)end.tv_nsec;
    end.tv_sec += (time_t)(duration_ns / NS_PER_SECOND);
    end.tv_nsec = (long)(duration_ns % NS_PER_SECOND);
    pthread_cond_timedwait((pthread_cond_t *)cond, (pthread_mutex_t *)mutex, &end);
}

void os_wake_all(os_cond *cond) { pthread_cond_broadcast((pthread_cond_t *)cond); }

struct os_thread {
    pthread_t id;
    void (*run)(void *);
    void *argument;
};

static void *thread_main(void *argument) {
    os_thread *thread = argument;
    thread->run(thread->argument);
    return NULL;
}

os_thread *os_thread_start(void (*run)(void *), void *argument) {
    os_thread *thread = malloc(sizeof *thread);
    if (!thread) return NULL;
    *thread = (os_thread){.run = run, .argument = argument};
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(&thread->id, NULL, thread_main, thread);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!error) return thread;
    free(thread);
    return NULL;
}

void os_thread_join(os_thread *thread) {
    pthread_join(thread->id, NULL);
    free(thread);
}

/* A thread's clock, as the kernel's MAKE_THREAD_CPUCLOCK names it. */
enum { CLOCK_ID_SHIFT = 3, SCHEDULED_TIME_OF_THREAD = 6 };

bool os_thread_is_running(uint64_t id, uint64_t *progress) {
    struct timespec used = {0};
    clock_gettime((clockid_t)((~(uint32_t)id << CLOCK_ID_SHIFT) | SCHEDULED_TIME_OF_THREAD), &used);
    *progress = ((uint64_t)used.tv_sec * NS_PER_SECOND) + (uint64_t)used.tv_nsec;
    char text[64];
    (void)snprintf(text, sizeof text, "/proc/self/task/%u/stat", (unsigned)id);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    text[size > 0 ? size : 0] = '\0';
    const char *after_name = strrchr(text, ')');
    return after_name && after_name[1] && (after_name[2] == 'R' || after_name[2] == 'D');
}

unsigned os_cpu_count(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : (unsigned)CPU_COUNT(&allowed);
}

/* From linux/membarrier.h, whose older versions lack them. */
enum { FENCE_OWN_THREADS = 8, PREPARE_TO_FENCE_OWN_THREADS = 16 };

bool os_can_fence_all_threads(void) {
    static atomic_bool refused;
    if (!refused && syscall(SYS_membarrier, PREPARE_TO_FENCE_OWN_THREADS, 0, 0)) refused = true;
    return !refused;
}

void os_fence_all_threads(void) {
    /* Once prepared, it fails only while the kernel is short of memory. */
    while (syscall(SYS_membarrier, FENCE_OWN_THREADS, 0, 0) && errno == ENOMEM) sched_yield();
}

uint64_t os_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return ((uint64_t)now.tv_sec * NS_PER_SECOND) + (uint64_t)now.tv_nsec;
}

void os_sleep_ns(uint64_t duration_ns) {
    struct timespec left = {(time_t)(duration_ns / NS_PER_SECOND),
                            (long)(duration_ns % NS_PER_SECOND)};
    while (nanosleep(&left, &left) && errno == EINTR) {
    }
}

size_t os_page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

uint64_t os_allow_more_files(uint64_t count) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit)) return 0;
    uint64_t before = limit.rlim_cur;
    limit.rlim_cur = count < limit.rlim_max - before ? before + count : limit.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &limit) ? before : limit.rlim_cur;
}

void *os_reserve(size_t size) {
    void *address = mmap(NULL, size, PROT_NONE, UNCOMMITTED, -1, 0);
    return address == MAP_FAILED ? NULL : address;
}

bool os_commit(void *address, size_t size) {
    return mprotect(address, size, PROT_READ | PROT_WRITE) == 0;
}

bool os_decommit(void *address, size_t size) {
    return mmap(address, size, PROT_NONE, UNCOMMITTED | MAP_FIXED, -1, 0) != MAP_FAILED;
}

void os_unreserve(void *address, size_t size) { munmap(address, size); }

void os_prefer_huge_pages(void *address, size_t size) { madvise(address, size, MADV_HUGEPAGE); }

void os_keep_from_children(void *address, size_t size) { madvise(address, size, MADV_DONTFORK); }

void *os_share_memory(const char *name, size_t size) {
    char path[256];
    (void)snprintf(path, sizeof path, "/dev/shm/%s-%u", name, (unsigned)geteuid());
    int file = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file < 0) return NULL;
    struct stat status;
    /* Another user's could shrink under us. And in a full folder, touching a hole would kill us. */
    bool sound = !fstat(file, &status) && status.st_uid == geteuid() && status.st_nlink == 1 &&
                 !posix_fallocate(file, 0, (off_t)size);
    void *address = sound ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : NULL;
    close(file);
    return address == MAP_FAILED ? NULL : address;
}
