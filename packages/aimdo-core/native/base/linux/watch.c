/* Notice of a write, from a read lease.
 *
 * A lease needs a descriptor and announces its breaking by a signal. Both belong to one thread, the
 * holder. It has a table of descriptors to itself, so that they use up none of the program's and no
 * child inherits them, and it takes the signal without a handler. The program's descriptors, and so
 * its GPU driver, are out of its reach: a second thread runs the callbacks. */
#define _GNU_SOURCE
#include "base/os.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Linux never sends it otherwise. Waiting for SIGIO could take one that was meant for the program.
 */
#define NOTICE SIGSTKFLT
#define NS_PER_SECOND 1000000000U
#define USUAL_BREAK_SECONDS 45
/* The same on every architecture, and newer than our oldest headers. */
#define CLOSE_RANGE_CALL 436
#define INTO_OWN_TABLE 2U

typedef enum watch_step { ASKED, HELD, BREAKING, CALLING, TO_RELEASE, OVER } watch_step;

struct os_watch {
    os_watch *next; /* until it is over */
    watch_step step;
    const char *path; /* while it is asked for */
    os_file_state which;
    int descriptor;
    bool granted;
    uint64_t deadline_ns;
    os_before_write callback;
    void *argument;
};

static os_mutex lock;
static os_cond changed;
static os_watch *watches;
static os_thread *holder, *caller;
static pid_t holder_id;

/* Empty if it cannot be read. */
static void read_text(const char *path, char *text, size_t size) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t count = file < 0 ? 0 : read(file, text, size - 1);
    if (file >= 0) close(file);
    text[count > 0 ? count : 0] = 0;
}

/* How long the kernel holds a writer back, less a tenth for the last steps. */
static uint64_t patience_ns(void) {
    char text[32];
    read_text("/proc/sys/fs/lease-break-time", text, sizeof text);
    long seconds = text[0] ? strtol(text, NULL, 10) : USUAL_BREAK_SECONDS;
    return (uint64_t)(seconds > 0 ? seconds : INT32_MAX) * (NS_PER_SECOND / 10 * 9ULL);
}

static bool leaves_enough_descriptors(int descriptor) {
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)descriptor < limit.rlim_cur / 4;
}

static bool take_lease(os_watch *watch, bool own_table) {
    int file = watch->descriptor = open(watch->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return false;
    os_file_state state;
    struct f_owner_ex owner = {F_OWNER_TID, holder_id};
    /* The owner first, or the lease would make it the whole process. */
    if ((own_table || leaves_enough_descriptors(file)) &&
        !os_file_describe((os_file){file}, &state) && os_same_file(&state, &watch->which) &&
        !fcntl(file, F_SETOWN_EX, &owner) && !fcntl(file, F_SETSIG, NOTICE) &&
        !fcntl(file, F_SETLEASE, F_RDLCK))
        return true;
    close(file);
    return false;
}

static void advance(os_watch *watch, bool own_table, uint64_t deadline_ns) {
    if (watch->step == ASKED) {
        watch->granted = take_lease(watch, own_table);
        watch->step = watch->granted ? HELD : OVER;
    } else if (watch->step == HELD && fcntl(watch->descriptor, F_GETLEASE) != F_RDLCK) {
        watch->step = BREAKING;
        watch->deadline_ns = deadline_ns;
    } else if (watch->step == TO_RELEASE) {
        fcntl(watch->descriptor, F_SETLEASE, F_UNLCK); /* a child may share the descriptor */
        close(watch->descriptor);
        watch->step = OVER;
    }
}

static void hold_leases(void *unused) {
    (void)unused;
    uint64_t patience = patience_ns();
    /* Before Linux 5.9, we share the program's. */
    bool own_table = syscall(CLOSE_RANGE_CALL, 0U, ~0U, INTO_OWN_TABLE) == 0;
    sigset_t notice;
    sigemptyset(&notice);
    sigaddset(&notice, NOTICE);
    for (;;) {
        os_lock(&lock);
        holder_id = (pid_t)syscall(SYS_gettid);
        for (os_watch **link = &watches; *link;) {
            advance(*link, own_table, os_now_ns() + patience);
            if ((*link)->step == OVER)
                *link = (*link)->next;
            else
                link = &(*link)->next;
        }
        os_wake_all(&changed);
        os_unlock(&lock);
        sigwaitinfo(&notice, NULL);
    }
}

/* Until it has a number, it has yet to take its first look. */
static void wake_holder(void) {
    if (holder_id) syscall(SYS_tgkill, getpid(), holder_id, NOTICE);
}

static os_watch *first_at(watch_step step) {
    os_watch *watch = watches;
    while (watch && watch->step != step) watch = watch->next;
    return watch;
}

static void run_callbacks(void *unused) {
    (void)unused;
    os_lock(&lock);
    for (;;) {
        os_watch *watch = first_at(BREAKING);
        if (!watch) {
            os_wait(&changed, &lock);
            continue;
        }
        watch->step = CALLING;
        os_unlock(&lock);
        watch->callback(watch->argument, watch->deadline_ns);
        os_lock(&lock);
        watch->step = TO_RELEASE;
        wake_holder();
    }
}

/* A child must not inherit the half of a callback's work. */
static void before_fork(void) {
    os_lock(&lock);
    while (first_at(BREAKING) || first_at(CALLING)) os_wait(&changed, &lock);
}

static void in_parent(void) { os_unlock(&lock); }

static void in_child(void) {
    for (; watches; watches = watches->next) watches->step = OVER;
    holder = caller = NULL;
    holder_id = 0;
    memset(&changed, 0, sizeof changed);
    os_unlock(&lock);
}

static bool have_threads(void) {
    static bool ready_for_forks;
    ready_for_forks = ready_for_forks || !pthread_atfork(before_fork, in_parent, in_child);
    if (ready_for_forks && !caller) caller = os_thread_start(run_callbacks, NULL);
    if (caller && !holder) holder = os_thread_start(hold_leases, NULL);
    return holder != NULL;
}

os_watch *os_watch_start(const char *path, const os_file_state *which, os_before_write callback,
                         void *argument) {
    os_watch *watch = malloc(sizeof *watch);
    if (!watch) return NULL;
    *watch = (os_watch){.path = path, .which = *which, .callback = callback, .argument = argument};
    os_lock(&lock);
    if (have_threads()) {
        watch->next = watches;
        watches = watch;
        wake_holder();
        while (watch->step == ASKED) os_wait(&changed, &lock);
    }
    bool granted = watch->granted;
    os_unlock(&lock);
    if (granted) return watch;
    free(watch); // NOLINT(clang-analyzer-unix.Malloc): the holder has taken it off the list
    return NULL;
}

/* F_GETLEASE answers alike while a lease is being broken and once it is gone. This list does not.
 */
bool os_watch_holds(os_watch *watch) {
    char path[64];
    char text[512] = "";
    os_lock(&lock);
    (void)snprintf(path, sizeof path, "/proc/self/task/%d/fdinfo/%d", holder_id, watch->descriptor);
    if (watch->step != OVER) read_text(path, text, sizeof text);
    os_unlock(&lock);
    return strstr(text, " LEASE ") != NULL;
}

void os_watch_release(os_watch *watch) {
    os_lock(&lock);
    if (watch->step == HELD || watch->step == BREAKING) {
        watch->step = TO_RELEASE;
        wake_holder();
    }
    while (watch->step != OVER) os_wait(&changed, &lock);
    os_unlock(&lock);
}

void os_watch_end(os_watch *watch) {
    os_watch_release(watch);
    free(watch);
}
