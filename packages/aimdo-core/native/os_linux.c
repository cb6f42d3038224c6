#define _GNU_SOURCE
#include "os.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define NS_PER_SECOND 1000000000U
#define UNCOMMITTED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

_Static_assert(sizeof(pthread_mutex_t) <= sizeof(os_mutex), "os_mutex is too small");
_Static_assert(sizeof(pthread_cond_t) <= sizeof(os_cond), "os_cond is too small");

void os_lock(os_mutex *mutex) { pthread_mutex_lock((pthread_mutex_t *)mutex); }

void os_unlock(os_mutex *mutex) { pthread_mutex_unlock((pthread_mutex_t *)mutex); }

void os_wait(os_cond *cond, os_mutex *mutex) {
    pthread_cond_wait((pthread_cond_t *)cond, (pthread_mutex_t *)mutex);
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

unsigned os_cpu_count(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : (unsigned)CPU_COUNT(&allowed);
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

/* The number after `label` at the start of a line, or 0. */
static uint64_t read_number(const char *path, const char *label) {
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    uint64_t number = 0;
    char line[128];
    while (!number && fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) == 0)
            number = strtoull(line + strlen(label), NULL, 10);
    }
    (void)fclose(file);
    return number;
}

uint64_t os_total_ram_bytes(void) {
    uint64_t total = (uint64_t)sysconf(_SC_PHYS_PAGES) * os_page_bytes();
    uint64_t limit = read_number("/sys/fs/cgroup/memory.max", "");
    if (!limit) limit = read_number("/sys/fs/cgroup/memory/memory.limit_in_bytes", "");
    return limit && limit < total ? limit : total;
}

uint64_t os_available_ram_bytes(void) {
    uint64_t available = read_number("/proc/meminfo", "MemAvailable:") * 1024;
    return available ? available : (uint64_t)sysconf(_SC_AVPHYS_PAGES) * os_page_bytes();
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

void *os_loaded_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD); }

os_function os_symbol(void *library, const char *name) { return (os_function)dlsym(library, name); }

typedef struct rebinding {
    const char *const *prefixes;
    uintptr_t from, to;
    int count;
} rebinding;

static bool name_matches(const char *path, const char *const *prefixes) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    for (; *prefixes; prefixes++) {
        if (strncmp(name, *prefixes, strlen(*prefixes)) == 0) return true;
    }
    return false;
}

static int rebind_module(struct dl_phdr_info *module, size_t size, void *argument) {
    (void)size;
    rebinding *job = argument;
    if (!name_matches(module->dlpi_name, job->prefixes)) return 0;

    /* RELRO is listed as writable, but the loader has since protected it. */
    uintptr_t relro_begin = 0;
    uintptr_t relro_end = 0;
    for (int i = 0; i < module->dlpi_phnum; i++) {
        if (module->dlpi_phdr[i].p_type != PT_GNU_RELRO) continue;
        relro_begin = module->dlpi_addr + module->dlpi_phdr[i].p_vaddr;
        relro_end = relro_begin + module->dlpi_phdr[i].p_memsz;
    }
    for (int i = 0; i < module->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W)) continue;
        uintptr_t begin = module->dlpi_addr + segment->p_vaddr;
        uintptr_t end = begin + segment->p_memsz;
        begin = (begin + sizeof begin - 1) & ~(sizeof begin - 1);
        for (uintptr_t at = begin; at + sizeof at <= end; at += sizeof at) {
            uintptr_t *slot = (uintptr_t *)at;
            if (at >= relro_begin && at < relro_end) continue;
            if (__atomic_load_n(slot, __ATOMIC_RELAXED) != job->from) continue;
            __atomic_store_n(slot, job->to, __ATOMIC_RELEASE);
            job->count++;
        }
    }
    return 0;
}

int os_rebind(const char *const *prefixes, os_function from, os_function to) {
    rebinding job = {prefixes, (uintptr_t)from, (uintptr_t)to, 0};
    dl_iterate_phdr(rebind_module, &job);
    return job.count;
}
