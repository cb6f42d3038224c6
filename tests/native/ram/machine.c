#include "machine.h"

#include <errno.h>

#define SECOND_NS 1000000000U
/* build.py has the linker send the core's calls here. */
#define STANDS_FOR(name) __asm__("__wrap_" #name)

uint64_t real_now_ns(void) __asm__("__real_os_now_ns");
uint64_t now_ns(void) STANDS_FOR(os_now_ns);
os_ram measure_ram(void) STANDS_FOR(os_measure_ram);
bool is_cached(os_file file, uint64_t offset, uint64_t size) STANDS_FOR(os_file_is_cached);
void uncache(os_file file, uint64_t offset, uint64_t size) STANDS_FOR(os_file_uncache);
int read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size)
    STANDS_FOR(os_file_read_direct);

machine_state machine;
static _Atomic uint64_t skipped_ns;

void machine_set_available(uint64_t bytes) {
    machine.available_bytes = bytes;
    skipped_ns += SECOND_NS;
}

uint64_t now_ns(void) { return real_now_ns() + skipped_ns; }

os_ram measure_ram(void) {
    uint64_t available = machine.available_bytes;
    return (os_ram){16 * MARGIN_BYTES, available, available};
}

bool is_cached(os_file file, uint64_t offset, uint64_t size) {
    (void)file, (void)offset, (void)size;
    return machine.caches_all;
}

void uncache(os_file file, uint64_t offset, uint64_t size) {
    (void)file, (void)offset;
    machine.dropped_bytes += size;
}

/* The scratch folder may be one that has no direct reads. */
int read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size) {
    REQUIRE((offset | *size | (uintptr_t)destination) % OS_DIRECT_ALIGNMENT == 0);
    if (machine.refuses_direct_reads) return EINVAL;
    void (*meanwhile)(void) = atomic_exchange(&machine.during_direct_read, NULL);
    if (meanwhile) meanwhile();
    int error = os_file_read(file, offset, destination, size);
    for (uint64_t at = offset; at < offset + *size; at += OS_DIRECT_ALIGNMENT)
        machine.read_directly[at / OS_DIRECT_ALIGNMENT] = true;
    return error;
}
