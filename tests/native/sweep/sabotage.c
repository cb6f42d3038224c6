#include "sabotage.h"

#include <errno.h>

static os_mutex lock;
static sabotage_kind chosen;
static uint64_t to_skip, to_fail, failed;
static atomic_bool ram_is_taken;

void take_all_ram(void) { ram_is_taken = true; }

void sabotage(sabotage_kind kind, uint64_t skipped, uint64_t count) {
    aimdo_sim_fail("", skipped, kind == KIND_DRIVER ? count : 0, DRIVER_UNKNOWN_ERROR);
    os_lock(&lock);
    chosen = kind;
    to_skip = skipped;
    to_fail = count;
    os_unlock(&lock);
}

uint64_t sabotaged_so_far(void) {
    aimdo_sim_info info;
    aimdo_sim_describe(&info);
    os_lock(&lock);
    uint64_t count = failed + info.injected_failures;
    os_unlock(&lock);
    return count;
}

static bool fails(sabotage_kind kind) {
    os_lock(&lock);
    bool now = kind == chosen && !to_skip && to_fail;
    if (kind == chosen && to_skip) to_skip--;
    to_fail -= now;
    failed += now;
    os_unlock(&lock);
    return now;
}

void *failing_malloc(size_t size) { return fails(KIND_HOST) ? NULL : malloc(size); }

void *failing_calloc(size_t count, size_t size) {
    return fails(KIND_HOST) ? NULL : calloc(count, size);
}

void *failing_realloc(void *old, size_t size) {
    return fails(KIND_HOST) ? NULL : realloc(old, size);
}

void *failing_os_reserve(size_t size) { return fails(KIND_HOST) ? NULL : os_reserve(size); }

bool failing_os_commit(void *address, size_t size) {
    return !fails(KIND_HOST) && os_commit(address, size);
}

bool failing_os_decommit(void *address, size_t size) {
    return !fails(KIND_HOST) && os_decommit(address, size);
}

os_thread *failing_os_thread_start(void (*run)(void *), void *argument) {
    return fails(KIND_HOST) ? NULL : os_thread_start(run, argument);
}

void *failing_os_map_shared(os_file file, uint64_t offset, size_t size) {
    return fails(KIND_HOST) ? NULL : os_map_shared(file, offset, size);
}

int failing_os_file_open(const char *path, os_file *file) {
    return fails(KIND_FILE) ? EIO : os_file_open(path, file);
}

int failing_os_file_describe(os_file file, os_file_state *state) {
    return fails(KIND_FILE) ? EIO : os_file_describe(file, state);
}

int failing_os_file_read(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    return fails(KIND_FILE) ? EIO : os_file_read(file, offset, destination, size);
}

int failing_os_file_write(os_file file, uint64_t offset, const void *source, uint64_t *size) {
    return fails(KIND_FILE) ? EIO : os_file_write(file, offset, source, size);
}

int failing_os_file_read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    return fails(KIND_FILE) ? EIO : os_file_read_direct(file, offset, destination, size);
}

bool failing_os_file_is_cached(os_file file, uint64_t offset, uint64_t size) {
    return !ram_is_taken && os_file_is_cached(file, offset, size);
}

os_ram failing_os_measure_ram(void) {
    os_ram ram = os_measure_ram();
    return ram_is_taken ? (os_ram){.total_bytes = ram.total_bytes} : ram;
}
