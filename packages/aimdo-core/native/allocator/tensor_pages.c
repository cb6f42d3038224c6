#include "allocator/tensor_pages.h"

#include <stdlib.h>

/* A cache has many tensors of one size, and would lose much of the card to rounding. */
#define MIN_PAGES 2
#define BYTES_PER_WASTE 8
/* Enough that the gaps between tensors never leave none long enough. */
#define ADDRESSES_PER_BYTE 2

typedef struct tensor_page {
    uint64_t handle;
    uint64_t run; /* the pages of the tensor that begins here */
    bool mapped, enabled, used;
} tensor_page;

typedef struct tensor_pages {
    uint64_t address, page_bytes, count, mapped_count, used_count;
    uint64_t unreleased; /* the handle of a page that the driver would not take back, or 0 */
    bool is_ordered;
    bool needs_fence; /* work on other streams may still use the idle ones */
    const void *stream;
    tensor_page pages[];
} tensor_pages;

static _Thread_local uint64_t vouched_page_bytes;

void aimdo_spill_use_pages(uint64_t page_bytes) { vouched_page_bytes = page_bytes; }

/* Where addresses are few, the pages' would be all that torch has for the rest. */
int aimdo_spill_is_paged(const aimdo_device *device, uint64_t size, uint64_t page_bytes) {
    const driver_device *hardware = &device->hardware;
    return page_bytes && size >= MIN_PAGES * page_bytes &&
           round_up(size, page_bytes) - size <= size / BYTES_PER_WASTE &&
           size <= hardware->total_bytes && hardware->virtual_memory && !hardware->shares_addresses;
}

bool tensor_pages_serve(const aimdo_device *device, uint64_t size) {
    return aimdo_spill_is_paged(device, size, vouched_page_bytes);
}

static tensor_pages *open_pages(aimdo_device *device) {
    spill_state *spill = &device->spill;
    if (spill->pages) return spill->pages;
    uint64_t page_bytes = round_up(vouched_page_bytes, device->hardware.granularity_bytes);
    uint64_t count = ADDRESSES_PER_BYTE * device->hardware.total_bytes / page_bytes;
    tensor_pages *self = calloc(1, sizeof *self + (count * sizeof(tensor_page)));
    if (!self || driver.reserve(count * page_bytes, &self->address) != DRIVER_OK) {
        free(self);
        return NULL;
    }
    self->page_bytes = page_bytes;
    self->count = count;
    spill->pages_begin = self->address;
    spill->pages_end = self->address + (count * page_bytes);
    return spill->pages = self;
}

static void close_if_empty(aimdo_device *device) {
    tensor_pages *self = device->spill.pages;
    if (!self || self->mapped_count || self->unreleased) return;
    if (driver.unreserve(self->address, self->count * self->page_bytes) != DRIVER_OK) return;
    device->spill.pages_end = 0;
    device->spill.pages = NULL;
    free(self);
}

uint64_t tensor_pages_idle_bytes(const aimdo_device *device) {
    const tensor_pages *self = device->spill.pages;
    return self ? (self->mapped_count - self->used_count) * self->page_bytes : 0;
}

typedef struct place {
    uint64_t first, missing, left_over;
} place;

/* The unused run that lacks the fewest pages. Of those, the one in the smallest gap. */
static place find_place(const tensor_pages *self, uint64_t count) {
    place best = {0, UINT64_MAX, 0};
    for (uint64_t begin = 0, end = 0; begin < self->count; begin = end + 1) {
        uint64_t in_gap = 0;
        for (end = begin; end < self->count && !self->pages[end].used; end++)
            in_gap += self->pages[end].mapped;
        uint64_t mapped = 0;
        for (uint64_t i = begin; i < end; i++) {
            mapped += self->pages[i].mapped;
            if (i >= begin + count) mapped -= self->pages[i - count].mapped;
            if (i + 1 < begin + count) continue;
            place here = {i + 1 - count, count - mapped, in_gap - mapped};
            if (here.missing < best.missing ||
                (here.missing == best.missing && here.left_over < best.left_over))
                best = here;
        }
    }
    return best;
}

static bool fence(tensor_pages *self) {
    if (device_fence() != AIMDO_OK) return false;
    self->needs_fence = false;
    return true;
}

static bool unmap_page(tensor_pages *self, uint64_t index, uint64_t *handle) {
    int code;
    RETRY(code, driver.unmap_page(self->address + (index * self->page_bytes), self->page_bytes));
    if (code != DRIVER_OK) return false;
    self->pages[index].mapped = self->pages[index].enabled = false;
    self->mapped_count--;
    *handle = self->pages[index].handle;
    return true;
}

/* The last idle one, so that the rest stay together. The device has been fenced. */
static bool unmap_idle(tensor_pages *self, uint64_t *handle) {
    for (uint64_t i = self->count; i-- > 0;) {
        if (self->pages[i].mapped && !self->pages[i].used) return unmap_page(self, i, handle);
    }
    return false;
}

/* After a failure, that page must be released before another is unmapped or made. */
static bool release_page(aimdo_device *device, uint64_t handle) {
    int code = DRIVER_OK;
    if (handle) RETRY(code, driver.release_page(handle));
    if (code != DRIVER_OK) device_notice(device, AIMDO_NOTICE_RELEASE_FAILED);
    device->spill.pages->unreleased = code == DRIVER_OK ? 0 : handle;
    return code == DRIVER_OK;
}

static bool map_page(aimdo_device *device, uint64_t index, uint64_t handle) {
    tensor_pages *self = device->spill.pages;
    int code;
    RETRY(code,
          driver.map_page(self->address + (index * self->page_bytes), self->page_bytes, handle));
    if (code != DRIVER_OK) {
        release_page(device, handle);
        return false;
    }
    self->pages[index].handle = handle;
    self->pages[index].mapped = true;
    self->mapped_count++;
    return true;
}

static bool enable_page(aimdo_device *device, uint64_t index) {
    tensor_pages *self = device->spill.pages;
    uint64_t address = self->address + (index * self->page_bytes);
    uint64_t handle = 0;
    int code;
    RETRY(code, driver.enable_page(&device->hardware, address, self->page_bytes));
    self->pages[index].enabled = code == DRIVER_OK;
    if (code != DRIVER_OK && unmap_page(self, index, &handle)) release_page(device, handle);
    return code == DRIVER_OK;
}

static void set_used(tensor_pages *self, uint64_t first, uint64_t count, bool used) {
    for (uint64_t i = first; i < first + count; i++) self->pages[i].used = used;
    self->pages[first].run = used ? count : 0;
}

static bool fill(aimdo_device *device, place where, uint64_t count, uint64_t reused) {
    tensor_pages *self = device->spill.pages;
    if (!release_page(device, self->unreleased)) return false;
    if ((reused || self->needs_fence) && !fence(self)) return false;
    bool filled = true;
    bool is_fresh = false;
    for (uint64_t i = where.first; i < where.first + count && filled; i++) {
        if (self->pages[i].enabled) continue;
        if (!self->pages[i].mapped) {
            uint64_t handle = 0;
            filled = reused ? unmap_idle(self, &handle)
                            : !driver.create_page(&device->hardware, self->page_bytes, &handle);
            reused -= reused > 0;
            filled = filled && map_page(device, i, handle);
        }
        filled = filled && enable_page(device, i);
        is_fresh |= filled;
    }
    /* After a failure too, since the next tensor may get those that were mapped. */
    if (is_fresh) device_settle(device);
    return filled;
}

static uint64_t pages_in(const tensor_pages *self, int64_t bytes) {
    return bytes > 0 ? (uint64_t)bytes / self->page_bytes : 0;
}

uint64_t tensor_pages_take(aimdo_device *device, uint64_t size, int64_t spare_bytes,
                           int64_t room_bytes, const void *const *stream) {
    tensor_pages *self = open_pages(device);
    if (!self) return 0;
    uint64_t count = round_up(size, self->page_bytes) / self->page_bytes;
    uint64_t idle = self->mapped_count - self->used_count;
    const void *handle = stream ? *stream : NULL;
    self->needs_fence |= idle && handle != self->stream;
    place where = find_place(self, count);
    bool taken = where.missing != UINT64_MAX && count <= idle + pages_in(self, room_bytes);
    if (taken) {
        uint64_t beyond_spare = where.missing - least(where.missing, pages_in(self, spare_bytes));
        set_used(self, where.first, count, true);
        taken = fill(device, where, count, least(beyond_spare, idle - (count - where.missing)));
        if (!taken) set_used(self, where.first, count, false);
    }
    if (!taken) {
        close_if_empty(device);
        return 0;
    }
    self->used_count += count;
    self->is_ordered = stream != NULL;
    self->stream = handle;
    return self->address + (where.first * self->page_bytes);
}

void tensor_pages_shed(aimdo_device *device, uint64_t bytes) {
    tensor_pages *self = device->spill.pages;
    if (!self || !release_page(device, self->unreleased)) return;
    if (bytes && tensor_pages_idle_bytes(device) && fence(self)) {
        uint64_t handle = 0;
        uint64_t shed = 0;
        while (shed < bytes && unmap_idle(self, &handle) && release_page(device, handle))
            shed += self->page_bytes;
    }
    close_if_empty(device);
}

void aimdo_spill_release_pages(aimdo_device *device) {
    if (!device->spill.pages_end) return;
    driver_scope scope = device_begin_resize(device);
    tensor_pages_shed(device, UINT64_MAX);
    device_end_resize(device, scope);
}

static bool holds(const aimdo_device *device, uint64_t address) {
    return address < device->spill.pages_end && address >= device->spill.pages_begin;
}

static void take_back(aimdo_device *device, uint64_t address, const void *stream, bool is_watched) {
    tensor_pages *self = device->spill.pages;
    uint64_t first = (address - self->address) / self->page_bytes;
    uint64_t count = self->pages[first].run;
    set_used(self, first, count, false);
    self->used_count -= count;
    /* Otherwise the program is emptying torch's cache, or another stream may be using it. */
    if (stream == self->stream && (self->is_ordered ? is_watched : vouched_page_bytes != 0)) return;
    self->needs_fence = true;
    tensor_pages_shed(device, UINT64_MAX);
}

bool tensor_pages_take_back(aimdo_device *device, uint64_t address, const void *stream,
                            bool is_watched) {
    if (!holds(device, address)) return false;
    driver_scope scope = device_begin_resize(device);
    /* Another thread may have been giving those addresses back, and the driver reusing them. */
    bool is_ours = holds(device, address);
    if (is_ours) take_back(device, address, stream, is_watched);
    device_end_resize(device, scope);
    return is_ours;
}
