/* Moves mappings from a file to a copy of it. Nothing less survives a truncation, which takes even
 * the pages that a private mapping has copied. */
#define _GNU_SOURCE
#include "base/os.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The clock is read between pieces. */
#define PIECE_BYTES (16U << 20U)
/* glibc 2.17 has neither name. */
#define UNNAMED (020000000U | (unsigned)O_DIRECTORY)
#define MEMFD_CLOEXEC 1U

static bool fits_in_ram(size_t size) { return size <= os_available_ram_bytes() / 2; }

static bool has_room(int copy, size_t size) {
    struct rlimit limit; /* beyond which a write raises a signal */
    struct statfs disk;
    if (getrlimit(RLIMIT_FSIZE, &limit) || size > limit.rlim_cur || fstatfs(copy, &disk))
        return false;
    if (disk.f_type == TMPFS_MAGIC) return fits_in_ram(size);
    return size / (size_t)disk.f_bsize < disk.f_bavail;
}

static bool fill(int copy, const char *bytes, size_t size, uint64_t deadline_ns) {
    for (size_t done = 0; done < size;) {
        uint64_t count = size - done < PIECE_BYTES ? size - done : PIECE_BYTES;
        if (os_file_write((os_file){copy}, done, bytes + done, &count) || !count) return false;
        if (os_now_ns() > deadline_ns) return false;
        done += count;
    }
    return true;
}

static bool map_over(const os_views *views, int copy) {
    int flags = MAP_FIXED | MAP_NORESERVE | (copy < 0 ? MAP_ANONYMOUS : 0);
    int access = views->closed ? PROT_NONE : PROT_READ | PROT_WRITE;
    /* Reading shared zeros would take RAM. */
    int sharing = copy < 0 ? MAP_PRIVATE : MAP_SHARED;
    if (views->shared &&
        mmap(views->shared, views->size, PROT_READ, flags | sharing, copy, 0) == MAP_FAILED)
        return false;
    return !views->copy_on_write || mmap(views->copy_on_write, views->size, access,
                                         flags | MAP_PRIVATE, copy, 0) != MAP_FAILED;
}

/* Closes `copy`, which the mappings then hold. */
static bool detach_into(int copy, const os_views *views, uint64_t deadline_ns) {
    if (copy < 0) return false;
    const char *bytes = views->shared ? views->shared : views->copy_on_write;
    bool done = has_room(copy, views->size) && fill(copy, bytes, views->size, deadline_ns) &&
                map_over(views, copy);
    close(copy);
    return done;
}

static int create_in(const char *folder) {
    return open(folder, (int)UNNAMED | O_RDWR | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
}

bool os_detach_views(const os_views *views, const char *path, uint64_t deadline_ns) {
    char folder[OS_PATH_BYTES];
    const char *slash = strrchr(path, '/');
    (void)snprintf(folder, sizeof folder, "%.*s/", slash ? (int)(slash - path) : 0, path);
    /* A disk first, because the writer may need the RAM. A slow one must leave time for RAM. */
    uint64_t now = os_now_ns();
    if (now > deadline_ns) return false;
    uint64_t disk_deadline_ns =
        fits_in_ram(views->size) ? now + ((deadline_ns - now) / 2) : deadline_ns;
    return detach_into(create_in(folder), views, disk_deadline_ns) ||
           detach_into(create_in("/var/tmp"), views, disk_deadline_ns) ||
           detach_into((int)syscall(SYS_memfd_create, "aimdo", MEMFD_CLOEXEC), views, deadline_ns);
}

void os_blank_views(const os_views *views) { map_over(views, -1); }
