/* Moves a mapping from a file to a copy. Nothing less survives a truncation, which takes even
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
/* Beside its weights, a run's checkpoint may hold them in float32, with two moments of Adam's. */
#define AMPLE_PER_FILE 8U
#define AMPLE_EXTRA_BYTES (1ULL << 30U)
#define RAM_PER_RESERVE 8U
#define TEMPORARY_FOLDER "/var/tmp"

/* The writer may need as much again. */
static bool fits_in_ram(size_t size) {
    uint64_t reserve = os_total_ram_bytes() / RAM_PER_RESERVE;
    return size + (size > reserve ? size : reserve) <= os_available_ram_bytes();
}

static bool has_room(int copy, size_t size, uint64_t spare_bytes) {
    struct rlimit limit; /* beyond which a write raises a signal */
    struct statfs disk;
    if (getrlimit(RLIMIT_FSIZE, &limit) || size > limit.rlim_cur || fstatfs(copy, &disk))
        return false;
    if (disk.f_type == TMPFS_MAGIC && !fits_in_ram(size)) return false;
    /* A file in RAM alone has no blocks. */
    return !disk.f_blocks || (size + spare_bytes) / (size_t)disk.f_bsize < disk.f_bavail;
}

/* By their sizes, since the subvolumes and layers of one disk have different numbers. */
static bool may_share_a_disk(const char *first, const char *second) {
    struct statfs disks[2];
    return statfs(first, &disks[0]) || statfs(second, &disks[1]) ||
           disks[0].f_blocks == disks[1].f_blocks;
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

bool os_remap_view(os_view view, os_file file, uint64_t offset) {
    int access = view.copy_on_write ? PROT_READ | PROT_WRITE : PROT_READ;
    int flags = MAP_FIXED | MAP_NORESERVE | (view.copy_on_write ? MAP_PRIVATE : MAP_SHARED);
    return mmap(view.address, view.size, access, flags, (int)file.handle, (off_t)offset) !=
           MAP_FAILED;
}

/* Closes `file`, unless that becomes the copy. */
static bool into_file(int file, os_view view, uint64_t spare_bytes, uint64_t deadline_ns,
                      os_file *copy) {
    if (file < 0) return false;
    if (has_room(file, view.size, spare_bytes) &&
        fill(file, view.address, view.size, deadline_ns) &&
        os_remap_view(view, (os_file){file}, 0)) {
        copy->handle = file;
        return true;
    }
    close(file);
    return false;
}

static bool into_folder(const char *folder, os_view view, uint64_t spare_bytes,
                        uint64_t deadline_ns, os_file *copy) {
    int file = open(folder, (int)UNNAMED | O_RDWR | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    return into_file(file, view, spare_bytes, deadline_ns, copy);
}

static bool into_ram(os_view view) {
    int flags = MAP_ANONYMOUS | (view.copy_on_write ? MAP_PRIVATE : MAP_SHARED);
    void *ram = mmap(NULL, view.size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (ram == MAP_FAILED) return false;
    if (os_copy_mapped(ram, view.address, view.size) &&
        (view.copy_on_write || !mprotect(ram, view.size, PROT_READ)) &&
        mremap(ram, view.size, view.size, MREMAP_MAYMOVE | MREMAP_FIXED, view.address) !=
            MAP_FAILED)
        return true;
    munmap(ram, view.size);
    return false;
}

bool os_detach_view(os_view view, const char *path, uint64_t deadline_ns, os_file *copy) {
    copy->handle = -1;
    uint64_t now = os_now_ns();
    if (now > deadline_ns) return false;
    bool fits = fits_in_ram(view.size);
    if (view.copy_on_write && fits && into_ram(view)) return true; /* where a tensor belongs */

    char folder[OS_PATH_BYTES];
    const char *slash = strrchr(path, '/');
    (void)snprintf(folder, sizeof folder, "%.*s/", slash ? (int)(slash - path) : 0, path);
    uint64_t ample = (AMPLE_PER_FILE * view.size) + AMPLE_EXTRA_BYTES;
    /* A slow disk must leave time for RAM. */
    uint64_t soon = fits ? now + ((deadline_ns - now) / 2) : deadline_ns;
    uint64_t spare = may_share_a_disk(folder, TEMPORARY_FOLDER) ? ample : AMPLE_EXTRA_BYTES;
    if (into_folder(folder, view, ample, soon, copy) ||
        into_folder(TEMPORARY_FOLDER, view, spare, soon, copy))
        return true;
    if (fits && (into_file((int)syscall(SYS_memfd_create, "aimdo", MEMFD_CLOEXEC), view, 0,
                           deadline_ns, copy) ||
                 into_ram(view)))
        return true;
    /* The writer then still has the room of the file that it replaces. */
    return into_folder(TEMPORARY_FOLDER, view, 0, deadline_ns, copy) ||
           into_folder(folder, view, 0, deadline_ns, copy);
}
