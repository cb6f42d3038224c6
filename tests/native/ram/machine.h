/* A machine with as much RAM as a case says, and a disk that counts how it is read. */
#ifndef AIMDO_MACHINE_H
#define AIMDO_MACHINE_H

#include "../check.h"

#define MARGIN_BYTES (4 * MIB) /* of its 64 */

typedef struct machine_state {
    _Atomic uint64_t available_bytes;
    _Atomic uint64_t uncacheable_bytes; /* of those */
    _Atomic uint64_t dropped_bytes;
    _Atomic uint64_t exact_mappings;
    atomic_bool read_directly[1024]; /* by the sector */
    atomic_bool caches_all, refuses_direct_reads;
    void (*_Atomic during_direct_read)(void);
} machine_state;

extern machine_state machine;

/* Also lets so much time pass that nothing that was measured is fresh. */
void machine_set_available(uint64_t bytes);

/* build.py has the linker send the core's calls here. */
#define STANDS_FOR(name) __asm__("__wrap_" #name)

uint64_t real_now_ns(void) __asm__("__real_os_now_ns");
uint64_t now_ns(void) STANDS_FOR(os_now_ns);
os_ram measure_ram(void) STANDS_FOR(os_measure_ram);
bool is_cached(os_file file, uint64_t offset, uint64_t size) STANDS_FOR(os_file_is_cached);
void uncache(os_file file, uint64_t offset, uint64_t size) STANDS_FOR(os_file_uncache);
void read_mapping_exactly(void *address, size_t size) STANDS_FOR(os_read_mapping_exactly);
int read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size)
    STANDS_FOR(os_file_read_direct);

#endif
