#include "allocator/spill_copies.h"

#include "allocator/overflow.h"

static int order(void **event, void *earlier) {
    int code = DRIVER_OK;
    if (!*event) RETRY(code, driver.create_event(EVENT_ORDERS_STREAMS, event));
    if (code == DRIVER_OK) RETRY(code, driver.record_event(*event, earlier));
    return code;
}

static int queue(spill_lane *lane, bool to_ram, void *in_ram, uint64_t in_vram, uint64_t size,
                 void *const *after) {
    int code = DRIVER_OK;
    if (!lane->stream) RETRY(code, driver.create_stream(&lane->stream));
    if (code == DRIVER_OK && after) code = order(&lane->began, *after);
    if (code == DRIVER_OK && after)
        RETRY(code, driver.order_after_event(lane->stream, lane->began));
    if (code != DRIVER_OK) return code;
    RETRY(code, to_ram ? driver.download(in_ram, in_vram, size, lane->stream)
                       : driver.upload(in_vram, in_ram, size, lane->stream));
    if (code == DRIVER_OK) code = order(&lane->done[lane->count % SPILL_LANE_EVENTS], lane->stream);
    int drained; /* so that no piece lands later */
    if (code != DRIVER_OK) RETRY(drained, driver.wait_for_stream(lane->stream));
    return code;
}

static int64_t copy(aimdo_device *device, bool to_ram, uint64_t to, uint64_t from, uint64_t size,
                    void *const *after) {
    void *in_ram = overflow_locate(device, to_ram ? to : from, size);
    if (!in_ram) return fail(AIMDO_MISUSE, "neither side of a copy is in RAM");
    spill_lane *lane = &device->spill.lanes[to_ram];
    driver_scope scope;
    os_lock(&lane->lock);
    driver.enter(&device->hardware, &scope);
    int code = queue(lane, to_ram, in_ram, to_ram ? from : to, size, after);
    int64_t result =
        code ? check_driver(code, "copy a tensor") : (int64_t)((2 * lane->count++) + to_ram);
    driver.leave(&device->hardware, &scope);
    os_unlock(&lane->lock);
    return result;
}

int64_t aimdo_spill_copy(aimdo_device *device, uint64_t to, uint64_t from, uint64_t size,
                         void *stream) {
    return copy(device, overflow_locate(device, to, size) != NULL, to, from, size, &stream);
}

int spill_copy_unordered(aimdo_device *device, const aimdo_move *move) {
    uint64_t from = *(const uint64_t *)move->storage;
    uint64_t to = *(const uint64_t *)move->other;
    return (int)lesser(copy(device, move->to_ram != 0, to, from, move->size, NULL), AIMDO_OK);
}

int spill_drain_copies(aimdo_device *device) {
    int status = AIMDO_OK;
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    for (spill_lane *lane = device->spill.lanes; lane < device->spill.lanes + 2; lane++) {
        int code = DRIVER_OK;
        os_lock(&lane->lock);
        if (lane->stream) RETRY(code, driver.wait_for_stream(lane->stream));
        os_unlock(&lane->lock);
        if (status == AIMDO_OK) status = check_driver(code, "move a tensor");
    }
    driver.leave(&device->hardware, &scope);
    return status;
}

/* Its event may follow a later copy by now, which only makes the wait longer. */
static int follow(spill_lane *lane, uint64_t index, void *stream) {
    if (index >= lane->count) return fail(AIMDO_MISUSE, "no copy has that number");
    int code;
    RETRY(code, driver.order_after_event(stream, lane->done[index % SPILL_LANE_EVENTS]));
    if (code != DRIVER_OK) RETRY(code, driver.wait_for_stream(lane->stream));
    return check_driver(code, "wait for a tensor");
}

int aimdo_spill_await_copy(aimdo_device *device, uint64_t number, void *stream) {
    spill_lane *lane = &device->spill.lanes[number % 2];
    driver_scope scope;
    os_lock(&lane->lock);
    driver.enter(&device->hardware, &scope);
    int status = follow(lane, number / 2, stream);
    driver.leave(&device->hardware, &scope);
    os_unlock(&lane->lock);
    return status;
}
