/* The card's memory, and its settings from the environment. */
#include "stand_in.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* It is sparse, and no offset is used twice. */
#define FILE_BYTES (1ULL << 42U)

card gpu = {.file = -1};
pthread_mutex_t gpu_lock = PTHREAD_MUTEX_INITIALIZER;

void gpu_fault(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)fputs("The stand-in for amdgpu met ", stderr);
    (void)vfprintf(stderr, format, values);
    (void)fputs(".\n", stderr);
    va_end(values);
    abort();
}

void *allocated(uint64_t size) {
    void *memory = calloc(1, size);
    if (!memory) gpu_fault("the end of RAM");
    return memory;
}

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return ((uint64_t)now.tv_sec * 1000000000U) + (uint64_t)now.tv_nsec;
}

int file_in_ram(const char *name) { return (int)syscall(SYS_memfd_create, name, MFD_CLOEXEC); }

static void power_on(void) {
    const char *capacity = secure_getenv("STAND_IN_VRAM_BYTES");
    if (!capacity) gpu_fault("no STAND_IN_VRAM_BYTES");
    gpu.capacity_bytes = strtoull(capacity, NULL, 10);
    gpu.cpu_visible = secure_getenv("STAND_IN_CPU_VISIBLE") != NULL;
    struct stat status;
    int file = file_in_ram("gpu");
    if (file < 0 || ftruncate(file, FILE_BYTES) || fstat(file, &status))
        gpu_fault("a refusal of the file for its memory");
    gpu.memory = mmap(NULL, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (gpu.memory == MAP_FAILED) gpu_fault("a refusal of the addresses for its memory");
    gpu.inode = status.st_ino;
    gpu.file = file;
}

int card_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, power_on);
    return fcntl(gpu.file, F_DUPFD_CLOEXEC, 0);
}

bool card_is_behind(int file) {
    struct stat status;
    return gpu.file >= 0 && fstat(file, &status) == 0 && status.st_ino == gpu.inode;
}
