/* Moves tensors between VRAM and RAM, by copying their bytes and swapping their storages' memory.
 *
 * The caller holds the GIL throughout, so no thread begins an operator. One that is in the middle
 * of an operator may have the old address, so we wait until it is asleep again. */
#include <string.h>

#include "allocator/overflow.h"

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

static int queue_copy(aimdo_device *device, const aimdo_move *move) {
    uint64_t from = *(const uint64_t *)move->storage;
    uint64_t to = *(const uint64_t *)move->other;
    void *in_ram = overflow_locate(device, move->to_ram ? to : from, move->size);
    if (!in_ram) return fail(AIMDO_MISUSE, "neither side of a move is in RAM");
    void **stream = &device->spill.streams[move->to_ram != 0];
    int code = DRIVER_OK;
    if (!*stream) RETRY(code, driver.create_stream(stream));
    if (code == DRIVER_OK)
        RETRY(code, move->to_ram ? driver.download(in_ram, from, move->size, *stream)
                                 : driver.upload(to, in_ram, move->size, *stream));
    return check_driver(code, "move a tensor");
}

static int copy_all(aimdo_device *device, const aimdo_move *moves, uint64_t count) {
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    int status = AIMDO_OK;
    for (uint64_t i = 0; i < count && status == AIMDO_OK; i++)
        status = queue_copy(device, &moves[i]);
    for (int i = 0; i < 2; i++) {
        int code = DRIVER_OK;
        if (device->spill.streams[i]) RETRY(code, driver.wait_for_stream(device->spill.streams[i]));
        if (status == AIMDO_OK) status = check_driver(code, "move a tensor");
    }
    driver.leave(&device->hardware, &scope);
    return status;
}

int aimdo_spill_move(aimdo_device *device, const aimdo_move *moves, uint64_t count,
                     const aimdo_threads *threads, uint64_t fenced_at) {
    uint64_t progress = aimdo_threads_await_sleep(threads);
    int status = fenced_at && progress == fenced_at ? AIMDO_OK : aimdo_device_wait(device);
    if (status == AIMDO_OK) status = copy_all(device, moves, count);
    for (uint64_t i = 0; i < count && status == AIMDO_OK; i++) {
        uint64_t kept[AIMDO_DATA_POINTER_WORDS];
        memcpy(kept, (void *)moves[i].storage, sizeof kept);
        memcpy((void *)moves[i].storage, (void *)moves[i].other, sizeof kept);
        memcpy((void *)moves[i].other, kept, sizeof kept);
    }
    return status;
}
