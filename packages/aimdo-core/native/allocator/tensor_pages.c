#include "allocator/tensor_pages.h"

#include <stdlib.h>

/* So rounding wastes at most a fifth. */
#define MIN_PAGES 4
/* Enough that the gaps between tensors never leave none long enough. */
#define ADDRESSES_PER_BYTE 2

typedef struct tensor_page {
    uint64_t handle;
    uint64_t run; /* the pages of the tensor that begins here */
    bool mapped, used;
} tensor_page;

typedef struct tensor_pages {
    uint64_t address, page_bytes, count, mapped_count, used_count;
    bool is_ordered;
    const void *stream;
    tensor_page pages[];
} tensor_pages;

static _Thread_local uint64_t vouched_page_bytes;

void aimdo_spill_use_pages(uint64_t page_bytes) { vouched_page_bytes = page_bytes; }

bool tensor_pages_serve(const aimdo_device *device, uint64_t size) {
    return vouched_page_bytes && size >= MIN_PAGES * vouched_page_bytes &&
           device->hardware.virtual_memory;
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
    if (!self || self->mapped_count) return;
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

/* The last idle one, so that the rest stay together. The device has been fenced. */
static bool unmap_idle(tensor_pages *self, uint64_t *handle) {
    for (uint64_t i = self->count; i-- > 0;) {
        tensor_page *page = &self->pages[i];
        if (!page->mapped || page->used) continue;
        int code;
        RETRY(code, driver.unmap_page(self->address + (i * self->page_bytes), self->page_bytes));
        if (code != DRIVER_OK) return false;
        page->mapped = false;
        self->mapped_count--;
        *handle = page->handle;
        return true;
    }
    return false;
}

static void release_page(aimdo_device *device, uint64_t handle) {
    int code;
    RETRY(code, driver.release_page(handle));
    if (code != DRIVER_OK) device_notice(device, AIMDO_NOTICE_RELEASE_FAILED);
}

static bool map_page(aimdo_device *device, uint64_t index, uint64_t handle) {
    tensor_pages *self = device->spill.pages;
    uint64_t address = self->address + (index * self->page_bytes);
    int code;
    RETRY(code, driver.map_page(address, self->page_bytes, handle));
    if (code == DRIVER_OK) {
        RETRY(code, driver.enable_page(&device->hardware, address, self->page_bytes));
        int undone;
        if (code != DRIVER_OK) RETRY(undone, driver.unmap_page(address, self->page_bytes));
    }
    if (code != DRIVER_OK) {
        release_page(device, handle);
        return false;
    }
    self->pages[index].handle = handle;
    self->pages[index].mapped = true;
    self->mapped_count++;
    return true;
}

static void set_used(tensor_pages *self, uint64_t first, uint64_t count, bool used) {
    for (uint64_t i = first; i < first + count; i++) self->pages[i].used = used;
    self->pages[first].run = used ? count : 0;
}

static bool fill(aimdo_device *device, place where, uint64_t count, uint64_t reused) {
    tensor_pages *self = device->spill.pages;
    if (reused && device_fence() != AIMDO_OK) return false;
    for (uint64_t i = where.first; i < where.first + count; i++) {
        if (self->pages[i].mapped) continue;
        uint64_t handle = 0;
        bool obtained = reused ? unmap_idle(self, &handle)
                               : !driver.create_page(&device->hardware, self->page_bytes, &handle);
        reused -= reused > 0;
        if (!obtained || !map_page(device, i, handle)) return false;
    }
    if (where.missing) device_settle(device);
    return true;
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
    self->stream = stream ? *stream : NULL;
    return self->address + (where.first * self->page_bytes);
}

void tensor_pages_shed(aimdo_device *device, uint64_t bytes) {
    tensor_pages *self = device->spill.pages;
    if (bytes && tensor_pages_idle_bytes(device) && device_fence() == AIMDO_OK) {
        uint64_t handle = 0;
        for (uint64_t shed = 0; shed < bytes && unmap_idle(self, &handle); shed += self->page_bytes)
            release_page(device, handle);
    }
    close_if_empty(device);
}

void aimdo_spill_release_pages(aimdo_device *device) {
    if (!device->spill.pages_end) return;
    driver_scope scope = device_begin_resize(device);
    tensor_pages_shed(device, UINT64_MAX);
    device_end_resize(device, scope);
}

bool tensor_pages_take_back(aimdo_device *device, uint64_t address, const void *stream,
                            bool is_watched) {
    if (address >= device->spill.pages_end || address < device->spill.pages_begin) return false;
    driver_scope scope = device_begin_resize(device);
    tensor_pages *self = device->spill.pages;
    uint64_t first = (address - self->address) / self->page_bytes;
    uint64_t count = self->pages[first].run;
    set_used(self, first, count, false);
    self->used_count -= count;
    /* Otherwise the program is emptying torch's cache, or another stream may be using it. */
    bool is_kept = self->is_ordered ? is_watched && stream == self->stream : vouched_page_bytes != 0;
    if (!is_kept) tensor_pages_shed(device, UINT64_MAX);
    device_end_resize(device, scope);
    return true;
}
