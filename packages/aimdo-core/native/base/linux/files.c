/* Files and their mappings on Linux. */
#define _GNU_SOURCE
#include "base/os.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define NS_PER_SECOND 1000000000U

int os_file_open(const char *path, os_file *file) {
    file->handle = open(path, O_RDONLY | O_CLOEXEC);
    return file->handle < 0 ? errno : 0;
}

int os_file_describe(os_file file, os_file_state *state) {
    struct stat status;
    if (fstat((int)file.handle, &status)) return errno;
    state->size = (uint64_t)status.st_size;
    state->written_at =
        ((uint64_t)status.st_mtim.tv_sec * NS_PER_SECOND) + (uint64_t)status.st_mtim.tv_nsec;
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

void *os_map_copy_on_write(os_file file, size_t size) {
    return map(file, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE);
}

void os_unmap(void *address, size_t size) { munmap(address, size); }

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

void *os_map_closed(os_file file, size_t size) {
    return map(file, 0, size, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE);
}
