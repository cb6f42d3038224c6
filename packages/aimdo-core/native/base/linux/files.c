/* Files and their mappings on Linux. */
#define _GNU_SOURCE
#include "base/os.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "base/status.h"

#define NS_PER_SECOND 1000000000U
/* Linux stamps files by a clock that ticks at least this often, and FAT's stamps are the coarsest.
 */
#define TICK_NS 10000000ULL
#define COARSE_TICK_NS (2ULL * NS_PER_SECOND)
/* statx is newer than our oldest headers. */
#ifdef __aarch64__
#define STATX_CALL 291
#else
#define STATX_CALL 332
#endif
#define STATX_OWN_HANDLE_FORCE_SYNC 0x3000
#define STATX_USUAL_FIELDS 0x7FFU
/* Linux reads no more than its read-ahead for one hint, and this is the usual least. */
#define ADVISED_BYTES (128U << 10U)
/* In an entry of /proc/self/pagemap. */
#define PAGE_PRESENT_OR_SWAPPED (3ULL << 62U)
#define PAGE_OF_FILE (1ULL << 61U)
#define ENTRIES_PER_READ 1024U
#define BLOCK_BYTES 512U /* of getrusage */
/* Beyond the end of any file. */
#define FAR_OFFSET (1ULL << 43U)

static uint64_t in_ns(struct timespec time) {
    return ((uint64_t)time.tv_sec * NS_PER_SECOND) + (uint64_t)time.tv_nsec;
}

int os_file_open(const char *path, os_file *file) {
    file->handle = open(path, O_RDONLY | O_CLOEXEC);
    return file->handle < 0 ? errno : 0;
}

int os_file_describe(os_file file, os_file_state *state) {
    struct stat status;
    if (fstat((int)file.handle, &status)) return errno;
    state->size = (uint64_t)status.st_size;
    state->written_at = in_ns(status.st_mtim);
    state->changed_at = in_ns(status.st_ctim);
    const uint64_t attributes[] = {status.st_nlink, status.st_mode, status.st_uid, status.st_gid};
    state->attributes = 0;
    for (size_t i = 0; i < 4; i++)
        state->attributes = (state->attributes * 1000003U) + attributes[i];
    state->volume = status.st_dev;
    state->number = status.st_ino;
    return 0;
}

int os_file_read(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    ssize_t count;
    do count = pread((int)file.handle, destination, *size, (off_t)offset);
    while (count < 0 && errno == EINTR);
    if (count < 0) return errno;
    *size = (uint64_t)count;
    return 0;
}

/* The flag and the advice would hold for every user of a handle, and opening costs little beside a
 * large read. */
static int read_reopened(os_file file, int flags, uint64_t offset, void *destination,
                         uint64_t *size) {
    char link[64];
    (void)snprintf(link, sizeof link, "/proc/self/fd/%d", (int)file.handle);
    os_file own = {open(link, O_RDONLY | O_CLOEXEC | flags)};
    if (own.handle < 0) return errno;
    (void)posix_fadvise((int)own.handle, 0, 0, POSIX_FADV_RANDOM);
    int error = os_file_read(own, offset, destination, size);
    os_file_close(own);
    return error;
}

int os_file_read_exactly(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    return read_reopened(file, 0, offset, destination, size);
}

int os_file_read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    return read_reopened(file, O_DIRECT, offset, destination, size);
}

uint64_t os_thread_disk_bytes(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return (uint64_t)usage.ru_inblock * BLOCK_BYTES;
}

int os_file_write(os_file file, uint64_t offset, const void *source, uint64_t *size) {
    ssize_t count;
    do count = pwrite((int)file.handle, source, *size, (off_t)offset);
    while (count < 0 && errno == EINTR);
    if (count < 0) return errno;
    *size = (uint64_t)count;
    return 0;
}

void os_file_uncache(os_file file, uint64_t offset, uint64_t size) {
    if (size)
        (void)posix_fadvise((int)file.handle, (off_t)offset, (off_t)size, POSIX_FADV_DONTNEED);
}

void os_file_close(os_file file) { close((int)file.handle); }

static void *map(os_file file, uint64_t offset, size_t size, int protection, int flags) {
    void *address = mmap(NULL, size, protection, flags, (int)file.handle, (off_t)offset);
    return address == MAP_FAILED ? NULL : address;
}

void *os_map_shared(os_file file, uint64_t offset, size_t size) {
    return map(file, offset, size, PROT_READ, MAP_SHARED);
}

void *os_map_copy_on_write(os_file file, uint64_t offset, size_t size) {
    return map(file, offset, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE);
}

void os_unmap(void *address, size_t size) { munmap(address, size); }

static bool page_is_cached(os_file file, uint64_t offset) {
    unsigned char flags = 0;
    void *page = os_map_shared(file, offset / os_page_bytes() * os_page_bytes(), 1);
    if (!page) return false;
    bool cached = !mincore(page, 1, &flags) && (flags & 1U);
    os_unmap(page, 1);
    return cached;
}

/* Of a file that we may not write to, Linux says that every page is cached, even past its end. */
bool os_file_is_cached(os_file file, uint64_t offset, uint64_t size) {
    return page_is_cached(file, offset + (size / 2)) && page_is_cached(file, offset) &&
           page_is_cached(file, offset + size - 1) && !page_is_cached(file, FAR_OFFSET);
}

void os_read_mapping_exactly(void *address, size_t size) {
    (void)madvise(address, size, MADV_RANDOM);
    for (size_t done = 0; done < size; done += ADVISED_BYTES)
        (void)madvise((char *)address + done, least(size - done, ADVISED_BYTES), MADV_WILLNEED);
}

bool os_page_out_mapping(void *address, size_t size) {
    return madvise(address, size, MADV_DONTNEED) == 0;
}

bool os_copy_mapped(void *destination, const void *source, size_t size) {
    for (size_t done = 0; done < size;) {
        struct iovec to = {(char *)destination + done, size - done};
        struct iovec from = {(char *)source + done, size - done};
        ssize_t count = process_vm_readv(getpid(), &to, 1, &from, 1, 0);
        if (count < 0 && errno != EFAULT) { /* some sandboxes forbid the call */
            memcpy(to.iov_base, from.iov_base, to.iov_len);
            return true;
        }
        if (count <= 0) return false;
        done += (size_t)count;
    }
    return true;
}

bool os_may_be_written(const void *address, size_t size) {
    os_file table;
    if (os_file_open("/proc/self/pagemap", &table)) return true;
    uint64_t entries[ENTRIES_PER_READ];
    uint64_t page = (uintptr_t)address / os_page_bytes();
    uint64_t end = (((uintptr_t)address + size - 1) / os_page_bytes()) + 1;
    bool written = false;
    for (; page < end && !written; page += ENTRIES_PER_READ) {
        uint64_t count = end - page < ENTRIES_PER_READ ? end - page : ENTRIES_PER_READ;
        uint64_t bytes = count * sizeof *entries;
        written = os_file_read(table, page * sizeof *entries, entries, &bytes) ||
                  bytes != count * sizeof *entries;
        for (uint64_t i = 0; i < count && !written; i++)
            written = (entries[i] & PAGE_PRESENT_OR_SWAPPED) && !(entries[i] & PAGE_OF_FILE);
    }
    os_file_close(table);
    return written;
}

bool os_keeps_writers_out(void) { return false; }

bool os_mapped_path(const void *address, size_t size, char path[OS_PATH_BYTES]) {
    char link[64];
    uintptr_t page = os_page_bytes();
    uintptr_t begin = (uintptr_t)address;
    (void)snprintf(link, sizeof link, "/proc/self/map_files/%" PRIxPTR "-%" PRIxPTR, begin,
                   begin + ((size + page - 1) / page * page));
    memset(path, 0, OS_PATH_BYTES);
    return readlink(link, path, OS_PATH_BYTES - 1) > 0;
}

void *os_map_again(void *address, size_t size) {
    void *again = mremap(address, 0, size, MREMAP_MAYMOVE);
    return again == MAP_FAILED ? NULL : again;
}

bool os_file_is_local(os_file file) {
    static const uint32_t LOCAL[] = {
        0xEF53,     /* ext2 to ext4 */
        0x58465342, /* XFS */
        0x9123683E, /* Btrfs */
        0x2FC12FC1, /* ZFS */
        0xF2F52010, /* F2FS */
        0xCA451A4E, /* bcachefs */
        0x794C7630, /* overlayfs, whose layers may not change while it is mounted */
        0x01021994, /* tmpfs */
        0x73717368, /* SquashFS */
        0xE0F5E1E2, /* EROFS */
        0x7366746E, /* ntfs3 */
        0x2011BAB0, /* exFAT */
        0x4D44,     /* FAT */
    };
    struct statfs disk;
    if (fstatfs((int)file.handle, &disk)) return false;
    for (size_t i = 0; i < sizeof LOCAL / sizeof *LOCAL; i++)
        if ((uint32_t)disk.f_type == LOCAL[i]) return true;
    return false;
}

void os_file_refresh(os_file file) {
    uint64_t unused[32];
    syscall(STATX_CALL, (int)file.handle, "", STATX_OWN_HANDLE_FORCE_SYNC, STATX_USUAL_FIELDS,
            unused);
}

void os_file_await_tick(const os_file_state *state) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t tick_ns = state->changed_at % NS_PER_SECOND ? TICK_NS : COARSE_TICK_NS;
    uint64_t age_ns = in_ns(now) - state->changed_at;
    if (age_ns < tick_ns) os_sleep_ns(tick_ns - age_ns);
}

bool os_file_redirect(os_file file, os_file other) {
    return dup3((int)other.handle, (int)file.handle, O_CLOEXEC) >= 0;
}
