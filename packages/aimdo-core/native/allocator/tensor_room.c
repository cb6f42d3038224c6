#include "allocator/tensor_room.h"

#include "allocator/ledger.h"
#include "allocator/overflow.h"
#include "allocator/tensor_pages.h"
#include "residency/evict.h"
#include "residency/measure.h"
#include "transfer/transfer.h"

/* A larger headroom was asked for on tensors' behalf. */
#define MAX_RESERVE_BYTES (512ULL << 20U)
/* torch packs tensors into segments of up to 20 MiB, and libraries' lasting workspaces take 32. RAM
 * would slow those for good, so they may have more of the reserve. */
#define RESERVE_PER_SMALL 8

static atomic_bool ever_paged;

/* These three need `resize`. */
static uint64_t reserve_bytes(const aimdo_device *device) {
    return least(device->budget.headroom_bytes, MAX_RESERVE_BYTES);
}

static uint64_t owed_to_ring(const aimdo_device *device) {
    const aimdo_vbar *ring = device->scratch;
    return ring ? (ring->page_count - ring->resident_count) * ring->page_bytes : 0;
}

static int64_t free_beyond(aimdo_device *device, uint64_t kept_bytes) {
    os_lock(&device->state);
    int64_t bytes = device->budget.free_bytes - (int64_t)(kept_bytes + owed_to_ring(device));
    os_unlock(&device->state);
    return bytes;
}

static uint64_t evictable_bytes(aimdo_device *device) {
    os_lock(&device->state);
    uint64_t bytes = evict_possible_bytes(device);
    os_unlock(&device->state);
    return bytes;
}

static driver_scope begin(aimdo_device *device) {
    driver_scope scope = device_begin_resize(device);
    device->cause = AIMDO_CAUSE_ALLOCATION;
    measure_budget(device);
    return scope;
}

/* Python plans with the whole reserve. The half that allocations may take covers its errors. */
int64_t aimdo_spill_room_bytes(aimdo_device *device) {
    driver_scope scope = begin(device);
    int64_t room = free_beyond(device, reserve_bytes(device)) +
                   (int64_t)(evictable_bytes(device) + tensor_pages_idle_bytes(device));
    device_end_resize(device, scope);
    return room;
}

static bool secure(aimdo_device *device, const allocation *request, bool asks_neighbours) {
    driver_scope scope = begin(device);
    uint64_t reserve = reserve_bytes(device);
    bool is_small = request->size <= reserve / RESERVE_PER_SMALL && !request->is_piece;
    int64_t lacking = (int64_t)request->growth_bytes -
                      free_beyond(device, is_small ? reserve / 4 : reserve / 2) -
                      (int64_t)evictable_bytes(device);
    bool fits = lacking <= (int64_t)tensor_pages_idle_bytes(device);
    if (fits && lacking > 0) tensor_pages_shed(device, (uint64_t)lacking);
    if (!fits && asks_neighbours)
        fits = measure_await_room(device, (uint64_t)(free_beyond(device, 0) + lacking) +
                                              owed_to_ring(device));
    device_end_resize(device, scope);
    return fits;
}

bool tensor_room_secure(aimdo_device *device, const allocation *request) {
    if (!request->growth_bytes || secure(device, request, false)) return true;
    transfer_finish_queuing(device); /* until when uploads pin their pages */
    return secure(device, request, !aimdo_spill_is_watched());
}

bool tensor_room_take_pages(aimdo_device *device, const allocation *request) {
    if (!request->address || !tensor_pages_serve(device, request->size)) return false;
    ever_paged = true;
    driver_scope scope = begin(device);
    uint64_t idle = tensor_pages_idle_bytes(device);
    evict_ranked_to_budget(device,
                           request->size - least(request->size, idle) + owed_to_ring(device));
    uint64_t reserve = reserve_bytes(device);
    uint64_t address = tensor_pages_take(device, request->size, free_beyond(device, 2 * reserve),
                                         free_beyond(device, reserve / 2), request->stream);
    measure_budget(device);
    device_end_resize(device, scope);
    if (!address) return false;
    ledger_add(device, address, request->size);
    *request->address = address;
    return true;
}

bool tensor_room_take_back(uint64_t address, const void *stream) {
    for (int ordinal = 0; ever_paged && ordinal < MAX_DEVICES; ordinal++) {
        aimdo_device *device = device_find(ordinal);
        if (device && tensor_pages_take_back(device, address, stream, aimdo_spill_is_watched()))
            return true;
    }
    return false;
}
