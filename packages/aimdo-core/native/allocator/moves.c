/* Moves tensors between VRAM and RAM, by copying their bytes and swapping their storages' memory.
 *
 * The caller holds the GIL throughout, so no thread begins an operator. One that is in the middle
 * of an operator may have the old address, so we wait until it is asleep again. */
#include <string.h>

#include "allocator/spill_copies.h"

/* Far longer than a launch takes. A thread that is still busy is computing something else. */
#define THREAD_PATIENCE_NS 250000000U
#define THREAD_NAP_NS 100000U

static uint64_t read_progress(const aimdo_threads *threads, bool *any_runs) {
    uint64_t sum = 1;
    *any_runs = false;
    for (uint64_t i = 0; i < threads->count; i++) {
        uint64_t progress = 0;
        *any_runs |= os_thread_is_running(threads->ids[i], &progress);
        sum += progress;
    }
    return sum;
}

/* Twice alike, since one that we have found asleep may be woken by the next. */
uint64_t aimdo_threads_await_sleep(const aimdo_threads *threads) {
    uint64_t began = os_now_ns();
    uint64_t before = 0;
    while (os_now_ns() - began < THREAD_PATIENCE_NS) {
        bool any_runs = false;
        uint64_t progress = read_progress(threads, &any_runs);
        if (!any_runs && progress == before) return progress;
        if (any_runs) os_sleep_ns(THREAD_NAP_NS);
        before = progress;
    }
    return 0;
}

static int copy_all(aimdo_device *device, const aimdo_move *moves, uint64_t count) {
    int status = AIMDO_OK;
    for (uint64_t i = 0; i < count && status == AIMDO_OK; i++)
        status = spill_copy_unordered(device, &moves[i]);
    int drained = spill_drain_copies(device);
    return status == AIMDO_OK ? drained : status;
}

void aimdo_spill_swap(uint64_t storage, uint64_t other) {
    uint64_t kept[AIMDO_DATA_POINTER_WORDS];
    memcpy(kept, (void *)storage, sizeof kept);
    memcpy((void *)storage, (void *)other, sizeof kept);
    memcpy((void *)other, kept, sizeof kept);
}

int aimdo_spill_move(aimdo_device *device, const aimdo_move *moves, uint64_t count,
                     const aimdo_threads *threads, uint64_t fenced_at) {
    uint64_t progress = aimdo_threads_await_sleep(threads);
    int status = fenced_at && progress == fenced_at ? AIMDO_OK : aimdo_device_wait(device);
    if (status == AIMDO_OK) status = copy_all(device, moves, count);
    for (uint64_t i = 0; i < count && status == AIMDO_OK; i++)
        aimdo_spill_swap(moves[i].storage, moves[i].other);
    return status;
}
