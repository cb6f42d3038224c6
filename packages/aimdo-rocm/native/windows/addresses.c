/* Device addresses on Windows, where HIP has few, does not get freed ones back, and crashes when
 * they run out. So reservations are kept for reuse, counted, and refused short of the end.
 *
 * They are reused whole and never split: mappings of two sizes in one reservation fail. */
#include <stdlib.h>

#include "../hip_api.h"
#include "base/status.h"

#define GIB (1ULL << 30U)
/* Of 256 GiB, 240 can be reserved. The rest of the gap is for what others took before we looked. */
#define OLD_SPACE_BYTES (232 * GIB)
#define NEW_SPACE_BYTES (4000 * GIB)
#define NEW_SPACE_FROM HIP_RELEASE(7, 17)
/* Sizes are rounded up by at most an eighth, so that similar models share a reservation. */
#define STEPS_PER_DOUBLING 8

typedef struct reservation {
    uint64_t address, size;
    bool idle;
    struct reservation *next;
} reservation;

static os_mutex lock;
static reservation *pool;
static uint64_t spent_bytes;
static bool drained;

static uint64_t rounded(uint64_t size) {
    uint64_t step = 1;
    while (step * 2 * STEPS_PER_DOUBLING <= size) step *= 2;
    return round_up(size, step);
}

static reservation *smallest_idle(uint64_t size) {
    reservation *best = NULL;
    for (reservation *next = pool; next; next = next->next) {
        if (next->idle && next->size >= size && (!best || next->size < best->size)) best = next;
    }
    return best;
}

static int reserve_anew(uint64_t size, reservation **added) {
    uint64_t space = hip.version >= NEW_SPACE_FROM ? NEW_SPACE_BYTES : OLD_SPACE_BYTES;
    uint64_t left = space - least(spent_bytes, space);
    if (size > left) return DRIVER_NO_ADDRESSES;
    if (rounded(size) <= left) size = rounded(size);
    reservation *fresh = malloc(sizeof *fresh);
    if (!fresh) return DRIVER_OUT_OF_MEMORY;
    *fresh = (reservation){.size = size, .next = pool};
    int code = cleared(hip.hipMemAddressReserve(&fresh->address, size, 0, 0, 0));
    if (code != DRIVER_OK) {
        free(fresh);
        return code;
    }
    spent_bytes += size;
    pool = *added = fresh;
    return DRIVER_OK;
}

int hip_reserve(uint64_t size, uint64_t *address) {
    os_lock(&lock);
    reservation *chosen = smallest_idle(size);
    /* A much larger one is a last resort, since its own model may be back. */
    int code = chosen && chosen->size <= 2 * size ? DRIVER_OK : reserve_anew(size, &chosen);
    if (chosen) {
        chosen->idle = false;
        *address = chosen->address;
    }
    os_unlock(&lock);
    return chosen ? DRIVER_OK : code;
}

static void free_idle(void) {
    for (reservation **link = &pool; *link;) {
        reservation *next = *link;
        if (next->idle && cleared(hip.hipMemAddressFree(next->address, next->size)) == DRIVER_OK) {
            *link = next->next;
            free(next);
        } else {
            link = &next->next;
        }
    }
}

int hip_unreserve(uint64_t address, uint64_t size) {
    (void)size;
    os_lock(&lock);
    reservation *found = pool;
    while (found && found->address != address) found = found->next;
    int code = found ? DRIVER_OK : HIP_INVALID_VALUE;
    if (found) found->idle = true;
    if (drained) free_idle();
    os_unlock(&lock);
    return code;
}

void hip_after_unmap(uint64_t address, uint64_t size) {
    (void)address;
    (void)size;
}

int hip_hook_unmaps(void) { return 0; }

void hip_count_addresses(uint64_t size) {
    os_lock(&lock);
    spent_bytes += size;
    os_unlock(&lock);
}

void hip_drain_addresses(void) {
    os_lock(&lock);
    drained = true;
    free_idle();
    os_unlock(&lock);
}
