#include "allocator/overflow.h"

#include <stdlib.h>

#include "host/ram_budget.h"
#include "transfer/locked_block.h"

/* A block serves anything over half its size. Sizes go up in steps, so that it also serves a cache
 * that grows a little with each token. */
#define MOST_WASTE 2
#define STEPS_PER_DOUBLING 16
#define MIN_STEP_BYTES (2ULL << 20U)

typedef struct ram_block {
    aimdo_locked_block memory;
    /* While it is idle. */
    struct ram_block *next;
    uint64_t idle_since_ns;
} ram_block;

static struct {
    _Atomic aimdo_key_setter set;
    _Atomic uint16_t key;
} dispatch;
static _Thread_local bool watched, asked;
static atomic_bool ever_lent;

void aimdo_spill_set_key(aimdo_key_setter set, uint16_t key) {
    dispatch.key = key;
    dispatch.set = set;
}

void aimdo_spill_watch_thread(int now_watched) {
    aimdo_key_setter set = dispatch.set;
    watched = now_watched != 0;
    if (set) set(dispatch.key, watched);
}

void aimdo_spill_ask_for_ram(int now_asked) { asked = now_asked != 0; }

void aimdo_spill_set_limit(aimdo_device *device, uint64_t limit_bytes) {
    device->spill.limit_bytes = device->hardware.integrated ? 0 : limit_bytes;
}

int aimdo_spill_is_watched(void) { return watched; }

bool overflow_is_asked(void) {
    bool was_asked = asked;
    asked = false;
    return was_asked;
}

bool overflow_is_allowed(aimdo_device *device, const allocation *request) {
    return device->spill.limit_bytes && (watched || running_a_model()) && !aimdo_capture_active() &&
           (request->address || request->is_piece);
}

static uint64_t block_bytes_for(uint64_t size) {
    uint64_t step = MIN_STEP_BYTES;
    while (2 * step * STEPS_PER_DOUBLING <= size) step *= 2;
    return round_up(size, step);
}

static void put_idle(aimdo_device *device, ram_block *block) {
    block->idle_since_ns = os_now_ns();
    os_lock(&device->state);
    block->next = device->spill.idle;
    device->spill.idle = block;
    os_unlock(&device->state);
}

/* The smallest within those sizes that has been idle for that long, once no queued kernel uses it.
 * Needs `blocks`, as do the functions that make and release them. */
static ram_block *take_idle(aimdo_device *device, uint64_t least_bytes, uint64_t most_bytes,
                            uint64_t idle_ns) {
    ram_block **best = NULL;
    os_lock(&device->state);
    uint64_t now = os_now_ns();
    for (ram_block **link = &device->spill.idle; *link; link = &(*link)->next) {
        /* One that kernels cannot reach is only waiting to be released. */
        uint64_t size = (*link)->memory.on_device ? (*link)->memory.locked_bytes : 0;
        if (size < least_bytes || size > most_bytes || now - (*link)->idle_since_ns < idle_ns)
            continue;
        best = link;
        most_bytes = size;
    }
    ram_block *block = best ? *best : NULL;
    if (block) *best = block->next;
    os_unlock(&device->state);
    if (!block || aimdo_device_wait(device) == AIMDO_OK) return block;
    put_idle(device, block);
    return NULL;
}

static bool release(aimdo_device *device, ram_block *block) {
    uint64_t size = block->memory.locked_bytes;
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    bool released = locked_memory_release(&block->memory) == DRIVER_OK;
    driver.leave(&device->hardware, &scope);
    if (!released) {
        put_idle(device, block);
        return false;
    }
    device->spill.locked_bytes -= size;
    ram_count(RAM_NEEDED, -(int64_t)size);
    free(block);
    return true;
}

static bool release_one(aimdo_device *device, uint64_t idle_ns) {
    ram_block *block = take_idle(device, 0, UINT64_MAX, idle_ns);
    return block && release(device, block);
}

void aimdo_spill_trim_idle(aimdo_device *device, uint64_t idle_ns) {
    for (bool released = true; released;) {
        os_lock(&device->spill.blocks);
        released = release_one(device, idle_ns);
        os_unlock(&device->spill.blocks);
    }
}

void aimdo_spill_trim(aimdo_device *device) { aimdo_spill_trim_idle(device, 0); }

static bool may_lock(aimdo_device *device, uint64_t size) {
    uint64_t limit_bytes = device->spill.limit_bytes;
    return size <= limit_bytes - least(limit_bytes, device->spill.locked_bytes);
}

static ram_block *create(aimdo_device *device, uint64_t size) {
    bool has_room = may_lock(device, size) && ram_room(RAM_NEEDED) >= (int64_t)size;
    ram_block *block = has_room ? calloc(1, sizeof *block) : NULL;
    if (!block) return NULL;
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    int code = locked_memory_create(size, driver.allocate_for_tensors, &block->memory);
    driver.leave(&device->hardware, &scope);
    if (code != DRIVER_OK) {
        free(block);
        return NULL;
    }
    device->spill.locked_bytes += size;
    ram_count(RAM_NEEDED, (int64_t)size);
    os_keep_from_children(block->memory.address, size);
    if (block->memory.on_device) return block;
    release(device, block);
    return NULL;
}

static ram_block *reuse_or_create(aimdo_device *device, uint64_t size) {
    uint64_t block_bytes = block_bytes_for(size);
    os_lock(&device->spill.blocks);
    ram_block *block = take_idle(device, size, MOST_WASTE * block_bytes, 0);
    if (!block) block = create(device, block_bytes);
    while (!block && release_one(device, 0)) block = create(device, block_bytes);
    os_unlock(&device->spill.blocks);
    return block;
}

static ram_block *obtain(aimdo_device *device, uint64_t size) {
    ram_block *block = reuse_or_create(device, size);
    uint64_t block_bytes = block_bytes_for(size);
    bool lacks_only_ram =
        !block && may_lock(device, block_bytes) && ram_room(RAM_NEEDED) < (int64_t)block_bytes;
    return lacks_only_ram && ram_await_room(block_bytes) ? reuse_or_create(device, size) : block;
}

static void count(aimdo_device *device, uint64_t *figure, uint64_t amount) {
    os_lock(&device->state);
    *figure += amount;
    os_unlock(&device->state);
}

bool overflow_lend(aimdo_device *device, const allocation *request) {
    bool may_fit = request->address && request->size && request->size <= device->ram_bytes;
    ram_block *block = may_fit ? obtain(device, request->size) : NULL;
    if (!block) {
        count(device, &device->spill.refusals, 1);
        return false;
    }
    ever_lent = true;
    os_lock(&device->state);
    span *lent = spans_add(&device->spill.lent, block->memory.on_device, request->size);
    if (lent) {
        lent->owner = (uintptr_t)block;
        device->spill.lent_bytes += request->size;
        *request->address = lent->address;
    }
    device->spill.refusals += !lent;
    os_unlock(&device->state);
    if (!lent) put_idle(device, block);
    return lent != NULL;
}

/* torch maps a piece and releases it by itself, so we only choose where the driver makes it. */
static bool make_piece(aimdo_device *device, const allocation *request) {
    bool fits = may_lock(device, request->size) && ram_await_room(request->size);
    bool made = fits && request->attempt_in_ram && !request->attempt_in_ram(request->arguments);
    if (fits && !made) device_notice(device, AIMDO_NOTICE_SEGMENTS_CANNOT_SPILL);
    if (!fits) count(device, &device->spill.refusals, 1);
    if (made) count(device, &device->spill.piece_bytes, request->size);
    return made;
}

bool overflow_rescue(aimdo_device *device, const allocation *request) {
    if (!(request->is_piece ? make_piece : overflow_lend)(device, request)) return false;
    count(device, &device->spill.overflowed_bytes, request->size);
    aimdo_spill_watch_thread(true);
    return true;
}

static bool take_back(aimdo_device *device, uint64_t address) {
    os_lock(&device->state);
    const span *lent = spans_find(&device->spill.lent, address, 1);
    ram_block *block = lent && lent->address == address ? (ram_block *)lent->owner : NULL;
    if (block) device->spill.lent_bytes -= spans_remove(&device->spill.lent, address);
    os_unlock(&device->state);
    if (block) put_idle(device, block);
    return block != NULL;
}

bool overflow_take_back(uint64_t address) {
    for (int ordinal = 0; ever_lent && ordinal < MAX_DEVICES; ordinal++) {
        aimdo_device *device = device_find(ordinal);
        if (device && take_back(device, address)) return true;
    }
    return false;
}

void *overflow_locate(aimdo_device *device, uint64_t address, uint64_t size) {
    os_lock(&device->state);
    const span *lent = spans_find(&device->spill.lent, address, 1);
    bool is_whole = lent && size <= lent->address + lent->size - address;
    char *found = is_whole ? ((ram_block *)lent->owner)->memory.address : NULL;
    if (found) found += address - lent->address;
    os_unlock(&device->state);
    return found;
}

int aimdo_spill_is_in_ram(aimdo_device *device, uint64_t address) {
    return overflow_locate(device, address, 1) != NULL;
}

void aimdo_spill_describe(aimdo_device *device, aimdo_spill_info *info) {
    const spill_state *spill = &device->spill;
    os_lock(&device->state);
    *info = (aimdo_spill_info){.lent_bytes = spill->lent_bytes,
                               .locked_bytes = spill->locked_bytes,
                               .overflowed_bytes = spill->overflowed_bytes,
                               .piece_bytes = spill->piece_bytes,
                               .refusals = spill->refusals,
                               .captures = device_capture_count()};
    os_unlock(&device->state);
}
