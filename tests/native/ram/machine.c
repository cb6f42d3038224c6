#define _GNU_SOURCE
#include "machine.h"

#include <errno.h>
#include <unistd.h>

#define SECOND_NS 1000000000U

machine_state machine;
static _Atomic uint64_t skipped_ns;

void machine_set_available(uint64_t bytes) {
    machine.available_bytes = bytes;
    skipped_ns += SECOND_NS;
}

uint64_t now_ns(void) { return real_now_ns() + skipped_ns; }

os_ram measure_ram(void) {
    uint64_t available = machine.available_bytes;
    return (os_ram){16 * MARGIN_BYTES, available, available - machine.uncacheable_bytes};
}

bool is_cached(os_file file, uint64_t offset, uint64_t size) {
    (void)file, (void)offset, (void)size;
    return machine.caches_all;
}

void uncache(os_file file, uint64_t offset, uint64_t size) {
    (void)file, (void)offset;
    machine.dropped_bytes += size;
}

void read_mapping_exactly(void *address, size_t size) {
    (void)address, (void)size;
    machine.exact_mappings++;
}

/* The scratch folder may be one that has no direct reads. */
int read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    REQUIRE((offset | *size | (uintptr_t)destination) % OS_DIRECT_ALIGNMENT == 0);
    if (machine.refuses_direct_reads) return EINVAL;
    os_file reopened = {dup((int)file.handle)};
    void (*meanwhile)(void) = atomic_exchange(&machine.during_direct_read, NULL);
    if (meanwhile) meanwhile();
    int error = os_file_read(reopened, offset, destination, size);
    os_file_close(reopened);
    for (uint64_t at = offset; at < offset + *size; at += OS_DIRECT_ALIGNMENT)
        machine.read_directly[at / OS_DIRECT_ALIGNMENT] = true;
    return error;
}
