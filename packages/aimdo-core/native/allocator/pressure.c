#include "allocator/pressure.h"

#include "allocator/ledger.h"
#include "allocator/overflow.h"
#include "allocator/planner.h"
#include "allocator/tensor_pages.h"
#include "allocator/tensor_room.h"
#include "device/graph_memory.h"
#include "residency/evict.h"
#include "residency/measure.h"
#include "residency/pageout.h"
#include "residency/poll.h"
#include "transfer/transfer.h"

/* With evictions that gain nothing, since another thread takes the room back. */
#define PATIENCE_NS 5000000000ULL

int aimdo_hooks_install(void) {
    static os_mutex installing;
    os_lock(&installing);
    int count = driver.install_hooks();
    os_unlock(&installing);
    return count;
}

void aimdo_hooks_trust(aimdo_device *device) { atomic_store(&device->hooks_trusted, true); }

static bool relieve(aimdo_device *device, uint64_t size) {
    transfer_finish_queuing(device);
    driver_scope scope = device_begin_resize(device);
    device->cause = AIMDO_CAUSE_ALLOCATION;
    measure_budget(device);
    /* The driver has refused, so the figures are too high: give a fair share even if they agree. */
    int64_t shortfall = (int64_t)size - device->budget.free_bytes;
    int64_t share = (int64_t)(size / 8) + 1;
    uint64_t evicted_before = device->evicted_bytes;
    uint64_t wanted = (uint64_t)(shortfall > share ? shortfall : share);
    /* Pages that are kept for tensors cost the least to lose. */
    uint64_t idle = tensor_pages_idle_bytes(device);
    tensor_pages_shed(device, wanted);
    bool evicted = tensor_pages_idle_bytes(device) < idle || evict_anything(device, wanted);
    if (!evicted && !pageout_is_due(device)) evicted = measure_await_room(device, size);
    device_end_resize(device, scope);
    return evicted || evict_await_unpin(device, evicted_before);
}

static void make_room(aimdo_device *device, const allocation *request) {
    driver_scope scope = device_begin_resize(device);
    device->cause = AIMDO_CAUSE_ALLOCATION;
    measure_budget(device);
    ledger_expect(device, (int64_t)request->size);
    evict_to_budget(device, request->growth_bytes);
    ledger_expect(device, -(int64_t)request->size);
    device_end_resize(device, scope);
}

static int refuse(const allocation *request) {
    if (request->address) *request->address = 0;
    return DRIVER_UNKNOWN_ERROR;
}

static uint64_t held_bytes(aimdo_device *device) {
    os_lock(&device->state);
    uint64_t bytes = device->budget.held_bytes;
    os_unlock(&device->state);
    return bytes;
}

static int retry(aimdo_device *device, const allocation *request) {
    uint64_t least_held = UINT64_MAX;
    uint64_t gained_at = 0;
    int code = DRIVER_OUT_OF_MEMORY;
    /* One attempt follows the last relief too: finished uploads may have let pages go. */
    for (bool hope = true; code == DRIVER_OUT_OF_MEMORY && hope;) {
        pageout_tally before = pageout_take_tally(device);
        hope = relieve(device, request->size);
        pageout_outcome saved = pageout_await(device, before);
        if (saved == PAGEOUT_FAILED) return refuse(request);
        uint64_t held = held_bytes(device);
        if (held < least_held) gained_at = os_now_ns();
        least_held = least(held, least_held);
        hope = (hope || saved == PAGEOUT_FREED) && os_now_ns() - gained_at < PATIENCE_NS;
        code = request->attempt(request->arguments);
    }
    return code;
}

/* It failed on this thread, so that torch would empty its cache and ask again. */
static _Thread_local uint64_t refused_bytes;
/* Of the pieces that torch has made and not yet mapped. */
static _Thread_local uint64_t run_bytes;

static int take_vram(aimdo_device *device, const allocation *request) {
    if (request->size > device->hardware.total_bytes) return request->attempt(request->arguments);
    atomic_fetch_add(&device->hook_calls, 1);
    if (request->measure || ledger_would_overflow(device, request->size)) {
        pageout_tally before = pageout_take_tally(device);
        make_room(device, request);
        if (pageout_await(device, before) == PAGEOUT_FAILED) return refuse(request);
    }
    int code = request->attempt(request->arguments);
    if (code == DRIVER_OUT_OF_MEMORY) code = retry(device, request);
    if (code != DRIVER_OK) return code;
    if (request->address) ledger_add(device, *request->address, request->size);
    /* It may have taken more than it said, as a fragmented pool does. */
    if (request->measure) poll_device(device, AIMDO_CAUSE_ALLOCATION);
    return code;
}

static int take_vram_or_ram(aimdo_device *device, const allocation *request) {
    bool is_tried = tensor_room_secure(device, request);
    int code = is_tried ? take_vram(device, request) : DRIVER_OUT_OF_MEMORY;
    if (code != DRIVER_OUT_OF_MEMORY) return code;
    if (request->is_cached && !aimdo_spill_is_watched() && refused_bytes != request->size) {
        refused_bytes = request->size;
        return code;
    }
    /* torch crashes if it gets more pieces for one tensor than it has addresses for. */
    bool is_endless = request->is_piece && run_bytes >= device->hardware.total_bytes;
    if (!is_endless && overflow_rescue(device, request)) return DRIVER_OK;
    if (is_endless) device_notice(device, AIMDO_NOTICE_SEGMENTS_CANNOT_SPILL);
    if (is_tried || is_endless) return code;
    if (device->adapter.is_paged)
        device_notice(device, request->is_piece ? AIMDO_NOTICE_SEGMENTS_CANNOT_SPILL
                                                : AIMDO_NOTICE_SYSTEM_PAGES);
    return take_vram(device, request);
}

static int lend(aimdo_device *device, const allocation *request) {
    return overflow_lend(device, request) ? DRIVER_OK : DRIVER_OUT_OF_MEMORY;
}

int pressure_allocate(const allocation *request) {
    aimdo_device *device = device_find(request->ordinal);
    if (!device) return request->attempt(request->arguments);
    if (overflow_is_asked()) return lend(device, request);
    if (!overflow_is_allowed(device, request)) return take_vram(device, request);
    int code =
        tensor_room_take_pages(device, request) ? DRIVER_OK : take_vram_or_ram(device, request);
    if (request->is_piece)
        run_bytes = code == DRIVER_OK ? run_bytes + request->size : 0;
    else if (code == DRIVER_OK)
        refused_bytes = 0;
    return code;
}

/* It takes addresses alone, and only they show how much the graph will need. */
static int allocate_for_graph(aimdo_device *device, allocation request) {
    request.growth_bytes = 0;
    request.measure = false;
    int code = pressure_allocate(&request);
    if (code == DRIVER_OK && graph_memory_add(device, *request.address, request.size))
        poll_device(device, AIMDO_CAUSE_ALLOCATION);
    return code;
}

static int find_room(void *arguments) {
    const allocation *room = arguments;
    aimdo_device *device = device_find(room->ordinal);
    driver_scope scope = device_begin_resize(device);
    device->cause = AIMDO_CAUSE_ALLOCATION;
    measure_budget(device);
    evict_to_budget(device, room->size - least(room->size, device->budget.headroom_bytes));
    bool found = device->budget.free_bytes >= (int64_t)room->size;
    device_end_resize(device, scope);
    return found ? DRIVER_OK : DRIVER_OUT_OF_MEMORY;
}

/* For a pool that cannot be left to fail and try again. Its idle memory may be of no use, so the
 * most that it can take has to be free beforehand: whole chunks, and one more at either end. */
static int secure_room(aimdo_device *device, uint64_t size) {
    uint64_t chunk_bytes = device->hardware.pool_chunk_bytes;
    if (!chunk_bytes || size > device->hardware.total_bytes) return DRIVER_OK;
    allocation room = {device->hardware.ordinal, size + (2 * chunk_bytes), .attempt = find_room};
    room.arguments = &room;
    os_lock(&device->state);
    int64_t sure_bytes = lesser((int64_t)device->budget.headroom_bytes, device->budget.free_bytes);
    os_unlock(&device->state);
    return (int64_t)room.size <= sure_bytes || find_room(&room) == DRIVER_OK ? DRIVER_OK
                                                                             : retry(device, &room);
}

int pressure_allocate_pooled(allocation request, void *stream, pool_reader read_pool) {
    aimdo_device *device = device_find(request.ordinal);
    request.stream = (const void *const *)&stream;
    if (device && overflow_is_asked()) return lend(device, &request);
    int planned = planner_allocate(device, request.size, stream, request.address);
    if (planned) return planned == AIMDO_PAGEOUT_FAILED ? refuse(&request) : DRIVER_OK;
    if (device && graph_memory_is_recorded(device, stream))
        return allocate_for_graph(device, request);

    uint64_t reserved = 0;
    uint64_t used = 0;
    if (!device || aimdo_capture_active() || !read_pool(request.ordinal, &reserved, &used))
        return pressure_allocate(&request);

    bool may_avoid_pool =
        device->hardware.pool_chunk_bytes && overflow_is_allowed(device, &request);
    if (may_avoid_pool && tensor_room_take_pages(device, &request)) return DRIVER_OK;
    int secured = secure_room(device, request.size);
    if (secured == DRIVER_UNKNOWN_ERROR) return refuse(&request);
    /* Only if RAM cannot serve either does the pool have its try, as it would without us. */
    if (secured == DRIVER_OUT_OF_MEMORY && may_avoid_pool && overflow_rescue(device, &request))
        return DRIVER_OK;
    request.growth_bytes = request.size - least(request.size, reserved - least(used, reserved));
    /* A fragmented pool grows although it seemed to have room. */
    bool grew = reserved > atomic_exchange(&device->pool_bytes, reserved);
    request.measure = request.growth_bytes > 0 || grew;
    int code = pressure_allocate(&request);

    uint64_t after = 0;
    if (atomic_load(&device->settle_ns) && read_pool(request.ordinal, &after, &used) &&
        after > reserved)
        device_settle(device);
    return code;
}

int pressure_launch_again(int ordinal, int (*attempt)(void *arguments), void *arguments) {
    aimdo_device *device = device_find(ordinal);
    if (!device) return DRIVER_OUT_OF_MEMORY;
    /* The driver does not say how much was lacking, and keeps what each failed launch has taken. */
    uint64_t all = device->hardware.total_bytes;
    allocation request = {ordinal, all, .attempt = attempt, .arguments = arguments};
    int code = retry(device, &request);
    poll_device(device, AIMDO_CAUSE_ALLOCATION);
    return code;
}

bool pressure_takes_free(uint64_t address, void *stream) {
    if (planner_free(address, stream) || overflow_take_back(address)) return true;
    ledger_remove(address);
    return tensor_room_take_back(address, stream);
}

void pressure_settle(int ordinal) {
    refused_bytes = run_bytes = 0;
    aimdo_device *device = device_find(ordinal);
    if (device) device_settle(device);
}
