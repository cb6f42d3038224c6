#include "residency/evict.h"

#include "host/ram_budget.h"
#include "residency/dirty.h"
#include "residency/measure.h"
#include "residency/page.h"
#include "residency/recovery.h"

/* Long enough for a thread to read a large weight from a disk. */
#define BRIEF_PATIENCE_NS 5000000000U
#define BRIEF_NAP_NS 100000U

/* Needs `state`. */
static uint64_t mark_victims(aimdo_vbar *vbar) {
    if (vbar->writable || !vbar->resident_count) return 0;
    uint64_t count = 0;
    for (uint64_t i = first_joined(vbar, vbar->watermark); i < vbar->page_count; i++) {
        if (!page_may_leave(vbar, i)) continue;
        vbar->pages[i].state = PAGE_LEAVING;
        count++;
    }
    vbar->leaving_count += count;
    return count;
}

static void settle_victim(aimdo_vbar *vbar, uint64_t index, bool unmapped) {
    aimdo_device *device = vbar->device;
    os_lock(&device->state);
    vbar->pages[index].state = unmapped ? PAGE_ABSENT : PAGE_RESIDENT;
    vbar->leaving_count--;
    if (unmapped) {
        vbar->resident_count--;
        measure_charge(device, -(int64_t)vbar->page_bytes);
    }
    if (unmapped && !vbar->retiring && vbar != device->scratch) {
        vbar->evicted_bytes += vbar->page_bytes;
        device->evicted_bytes += vbar->page_bytes;
        device->evicted_bytes_by_cause[vbar->cause] += vbar->page_bytes;
        vbar->recovery.evicted_pages++;
        if (vbar->writable) atomic_fetch_add(&device->pageouts.evictions, 1);
    }
    os_unlock(&device->state);
}

int evict_leaving(aimdo_vbar *vbar, int fenced) {
    int status = fenced;
    for (uint64_t i = 0; vbar->leaving_count; i++) {
        if (vbar->pages[i].state != PAGE_LEAVING) continue;
        int outcome = fenced ? fenced : dirty_write_back_page(vbar, i);
        if (outcome == AIMDO_OK) outcome = check_driver(page_unwind(vbar, i), "free a page");
        settle_victim(vbar, i, vbar->pages[i].backing != BACKING_MAPPED);
        if (outcome != AIMDO_OK) status = outcome;
    }
    return status;
}

int evict_above_watermark(aimdo_vbar *vbar) {
    os_lock(&vbar->device->state);
    uint64_t count = mark_victims(vbar);
    os_unlock(&vbar->device->state);
    return count ? evict_leaving(vbar, device_fence_to_evict(vbar->device)) : AIMDO_OK;
}

int evict_above_watermarks(aimdo_device *device) {
    uint64_t count = 0;
    os_lock(&device->state);
    for (aimdo_vbar *vbar = next_to_evict(device, NULL); vbar; vbar = next_to_evict(device, vbar))
        count += mark_victims(vbar);
    os_unlock(&device->state);
    if (count == 0) return AIMDO_OK;
    int fenced = device_fence_to_evict(device);
    int status = fenced;
    for (aimdo_vbar *vbar = next_to_evict(device, NULL); vbar; vbar = next_to_evict(device, vbar)) {
        int outcome = evict_leaving(vbar, fenced);
        if (outcome != AIMDO_OK) status = outcome;
    }
    return status;
}

static bool leaves_at_unpin(const aimdo_vbar *vbar, uint64_t index) {
    return vbar->brief && vbar->pages[index].pins;
}

uint64_t evict_lower_watermark(aimdo_vbar *vbar, uint64_t bytes, uint64_t kept_pages) {
    uint64_t found = 0;
    int64_t ram_bytes = vbar->dirty ? ram_room_in_system(RAM_NEEDED) : 0;
    for (uint64_t i = vbar->page_count; i > greatest(kept_pages, vbar->floor) && found < bytes;) {
        i--;
        bool leaves = page_may_leave(vbar, i) || leaves_at_unpin(vbar, i);
        /* Counting on a page that stays would shield all those before it. */
        if (leaves && !dirty_keeps_page(vbar, i, ram_bytes)) found += vbar->page_bytes;
        if (i >= vbar->watermark) continue;
        vbar->watermark = i;
        vbar->cause = vbar->device->cause;
    }
    return found;
}

enum { READ_ONLY = 1, WRITABLE = 2 };

static uint64_t lower_watermarks(aimdo_device *device, uint64_t bytes, unsigned kinds,
                                 const aimdo_vbar *last, uint64_t kept_pages) {
    uint64_t found = 0;
    for (aimdo_vbar *vbar = device->bottom; vbar && found < bytes; vbar = vbar->above) {
        /* A VBAR that holds nothing has nothing to give, and keeps its watermark. */
        if (vbar->resident_count && (kinds & (vbar->writable ? WRITABLE : READ_ONLY)))
            found += evict_lower_watermark(vbar, bytes - found, vbar == last ? kept_pages : 0);
        if (vbar == last) break;
    }
    return found;
}

void evict_ranked(aimdo_device *device, uint64_t bytes, const aimdo_vbar *last,
                  uint64_t kept_pages) {
    if (!device_may_evict(device)) return;
    os_lock(&device->state);
    if (last) {
        lower_watermarks(device, bytes, READ_ONLY + WRITABLE, last, kept_pages);
    } else { /* this may be a hook, which cannot be sure that a pageout will come */
        uint64_t found = lower_watermarks(device, bytes, READ_ONLY, NULL, 0);
        lower_watermarks(device, bytes - least(bytes, found), WRITABLE, NULL, 0);
    }
    os_unlock(&device->state);
    evict_above_watermarks(device);
}

static void set_scratch_watermark(aimdo_device *device, uint64_t pages) {
    os_lock(&device->state);
    device->scratch->watermark = pages;
    os_unlock(&device->state);
}

int evict_scratch(aimdo_device *device) {
    if (!device->scratch) return AIMDO_OK;
    set_scratch_watermark(device, 0);
    int status = evict_above_watermark(device->scratch);
    set_scratch_watermark(device, device->scratch->page_count);
    return status;
}

uint64_t evict_possible_bytes(const aimdo_device *device) {
    uint64_t bytes = 0;
    for (const aimdo_vbar *vbar = device->top; vbar; vbar = vbar->below) {
        for (uint64_t i = vbar->floor; vbar->resident_count && i < vbar->page_count; i++)
            bytes += page_is_idle(&vbar->pages[i]) ? vbar->page_bytes : 0;
    }
    return bytes;
}

void evict_ranked_to_budget(aimdo_device *device, uint64_t foreign_bytes) {
    os_lock(&device->state);
    recovery_observe(device, foreign_bytes);
    int64_t spare = budget_spare_bytes(&device->budget, foreign_bytes);
    os_unlock(&device->state);
    evict_ranked(device, spare < 0 ? (uint64_t)-spare : 0, NULL, 0);
}

void evict_to_budget(aimdo_device *device, uint64_t foreign_bytes) {
    evict_ranked_to_budget(device, foreign_bytes);
    /* The ring is needed again at once, so it does not make way for mere headroom. */
    os_lock(&device->state);
    bool desperate = budget_under_limit_bytes(&device->budget) < 0 ||
                     device->budget.free_bytes < (int64_t)foreign_bytes;
    os_unlock(&device->state);
    if (desperate) evict_scratch(device);
}

bool evict_anything(aimdo_device *device, uint64_t bytes) {
    uint64_t held_bytes = device->budget.held_bytes;
    evict_ranked(device, bytes, NULL, 0);
    if (device->budget.held_bytes == held_bytes) evict_scratch(device);
    return device->budget.held_bytes < held_bytes;
}

static bool any_leaves_at_unpin(aimdo_device *device) {
    bool found = false;
    os_lock(&device->state);
    for (const aimdo_vbar *vbar = device->top; vbar && !found; vbar = vbar->below) {
        for (uint64_t i = vbar->watermark; vbar->brief && i < vbar->page_count && !found; i++)
            found = leaves_at_unpin(vbar, i);
    }
    os_unlock(&device->state);
    return found;
}

bool evict_await_unpin(aimdo_device *device, uint64_t evicted_before) {
    uint64_t began = os_now_ns();
    while (any_leaves_at_unpin(device) && os_now_ns() - began < BRIEF_PATIENCE_NS)
        os_sleep_ns(BRIEF_NAP_NS);
    driver_scope scope = device_begin_resize(device);
    evict_above_watermarks(device);
    bool evicted = device->evicted_bytes > evicted_before;
    device_end_resize(device, scope);
    return evicted;
}
