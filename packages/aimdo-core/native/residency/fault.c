#include "residency/fault.h"

#include <inttypes.h>

#include "residency/evict.h"
#include "residency/map_wait.h"
#include "residency/measure.h"
#include "residency/page.h"
#include "residency/pageout.h"
#include "residency/vbar.h"

typedef struct range {
    aimdo_vbar *vbar;
    uint64_t first, end; /* pages */
} range;

static range pages_of(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    return (range){vbar, first_joined(vbar, offset / vbar->page_bytes),
                   end_joined(vbar, (offset + size - 1) / vbar->page_bytes)};
}

static int check_bounds(const aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    if (size > 0 && offset < vbar->size && size <= vbar->size - offset) return AIMDO_OK;
    return fail(AIMDO_MISUSE, "%" PRIu64 " bytes at %" PRIu64 " are not a range in %" PRIu64, size,
                offset, vbar->size);
}

/* ---- These need `state`. ---- */

static int64_t signature_of(range pages) {
    int64_t signature = 0;
    for (uint64_t i = pages.first; i < pages.end; i++) {
        const page *next = &pages.vbar->pages[i];
        if (next->state != PAGE_RESIDENT) return 0;
        if (next->generation > signature) signature = next->generation;
    }
    return signature;
}

static void add_pins(range pages) {
    for (uint64_t i = pages.first; i < pages.end; i++) pages.vbar->pages[i].pins++;
}

/* Returns whether that has freed a page which the watermark has passed. */
static bool drop_pins(range pages) {
    bool overtaken = false;
    device_note_unpin(pages.vbar->device);
    for (uint64_t i = pages.first; i < pages.end; i++) {
        page *next = &pages.vbar->pages[i];
        if (!next->pins) continue;
        next->pins--;
        overtaken = overtaken || (!next->pins && i >= pages.vbar->watermark);
    }
    return overtaken;
}

static int64_t pin_if_resident(range pages) {
    int64_t signature = signature_of(pages);
    if (signature) add_pins(pages);
    pages.vbar->device->faulted = true;
    return signature;
}

static void note_refusal(range pages) {
    for (uint64_t i = pages.first; i < pages.end; i++) pages.vbar->pages[i].refused = true;
    pages.vbar->wanted_pages = greatest(pages.vbar->wanted_pages, pages.end);
    pages.vbar->refused_at_ns = os_now_ns();
    pages.vbar->device->faulted = true;
}

static int check_pinned(range pages) {
    if (pages.vbar->closed) return vbar_fail_closed();
    for (uint64_t i = pages.first; i < pages.end; i++) {
        if (pages.vbar->pages[i].pins == 0) return fail(AIMDO_MISUSE, "the range is not pinned");
    }
    return AIMDO_OK;
}

/* ---- These need `resize`. ---- */

static int64_t absent_bytes(range pages) {
    uint64_t count = 0;
    for (uint64_t i = pages.first; i < pages.end; i++)
        count += pages.vbar->pages[i].state == PAGE_ABSENT;
    return (int64_t)(count * pages.vbar->page_bytes);
}

/* Whether it can be mapped with no eviction. */
static bool is_spare(range pages) {
    aimdo_device *device = pages.vbar->device;
    if (budget_is_stale(&device->budget)) measure_budget(device);
    return pages.end <= pages.vbar->watermark &&
           absent_bytes(pages) <= budget_spare_bytes(&device->budget, 0);
}

/* The two ways of making room differ in whom they may displace, and in what counts as room. */
typedef struct urgency {
    bool obeys_watermark;
    bool (*make_room)(range pages, int64_t bytes);
    bool (*evict_more)(range pages);
} urgency;

static bool make_room_by_rank(range pages, int64_t bytes) {
    aimdo_device *device = pages.vbar->device;
    int64_t shortfall = bytes - budget_spare_bytes(&device->budget, 0);
    if (shortfall > 0) evict_ranked(device, (uint64_t)shortfall, pages.vbar, pages.end);
    return bytes <= budget_spare_bytes(&device->budget, 0);
}

static bool evict_more_by_rank(range pages) {
    aimdo_device *device = pages.vbar->device;
    uint64_t held_bytes = device->budget.held_bytes;
    evict_ranked(device, pages.vbar->page_bytes, pages.vbar, pages.end);
    return device->budget.held_bytes < held_bytes;
}

static bool make_room_by_force(range pages, int64_t bytes) {
    aimdo_device *device = pages.vbar->device;
    int64_t shortfall = bytes - budget_spare_bytes(&device->budget, 0);
    if (shortfall > 0) evict_ranked(device, (uint64_t)shortfall, NULL, 0);
    if (bytes > budget_under_limit_bytes(&device->budget)) evict_scratch(device);
    return bytes <= budget_under_limit_bytes(&device->budget);
}

static bool evict_more_by_force(range pages) {
    aimdo_device *device = pages.vbar->device;
    return evict_anything(device, pages.vbar->page_bytes) ||
           measure_await_room(device, (uint64_t)absent_bytes(pages));
}

static const urgency BY_RANK = {true, make_room_by_rank, evict_more_by_rank};
static const urgency BY_FORCE = {false, make_room_by_force, evict_more_by_force};

/* Not if it may be refused, or has to evict, which waits for the whole device in any case. */
static bool would_wait(range pages, const urgency *how) {
    return pages.vbar->reserved && !pages.vbar->closed && absent_bytes(pages) &&
           map_wait_is_due() && (!how->obeys_watermark || is_spare(pages));
}

bool vbar_bring_in_if_spare(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    range pages = pages_of(vbar, offset, size);
    if (!absent_bytes(pages)) return true;
    if (vbar->closed || !is_spare(pages) || map_wait_is_due()) return false;
    for (uint64_t i = pages.first; i < pages.end; i++) {
        if (vbar->pages[i].state == PAGE_ABSENT && page_bring_in(vbar, i)) return false;
    }
    return true;
}

/* The pages are pinned. Returns the driver's code, or its "out of memory" for our own refusal. */
static int map_range(range pages, const urgency *how) {
    aimdo_device *device = pages.vbar->device;
    if (budget_is_stale(&device->budget)) measure_budget(device);
    if (!how->make_room(pages, absent_bytes(pages))) return DRIVER_OUT_OF_MEMORY;
    int code = DRIVER_OK;
    for (uint64_t i = pages.first; i < pages.end && code == DRIVER_OK; i++) {
        if (pages.vbar->pages[i].state != PAGE_ABSENT) continue;
        do code = page_bring_in(pages.vbar, i);
        while (code == DRIVER_OUT_OF_MEMORY && how->evict_more(pages));
    }
    pages_publish(pages.vbar, pages.first, pages.end);
    return code;
}

static int64_t back_range(range pages, const urgency *how) {
    aimdo_vbar *vbar = pages.vbar;
    aimdo_device *device = vbar->device;
    if (vbar->closed) return vbar_fail_closed();
    if (vbar->fixed && !vbar->reserved) return 0;
    device->cause = AIMDO_CAUSE_FAULT;
    /* What could never fit must not evict anything on its way to being refused. */
    uint64_t bytes = (pages.end - pages.first) * vbar->page_bytes;
    bool hopeless = bytes > least(device->budget.limit_bytes, device->hardware.total_bytes) ||
                    (how->obeys_watermark && pages.end > vbar->watermark);
    os_lock(&device->state);
    if (hopeless)
        note_refusal(pages);
    else
        add_pins(pages);
    os_unlock(&device->state);
    if (hopeless) return 0;

    int code = map_range(pages, how);

    bool for_good = how->obeys_watermark && code != DRIVER_OK && !pageout_is_due(device);
    os_lock(&device->state);
    int64_t signature = signature_of(pages);
    if (!signature) {
        drop_pins(pages);
        note_refusal(pages);
        if (for_good) {
            vbar->watermark = least(vbar->watermark, greatest(pages.end - 1, vbar->floor));
            vbar->cause = AIMDO_CAUSE_FAULT;
        }
    }
    os_unlock(&device->state);
    if (signature) return signature;

    evict_above_watermark(vbar);
    if (code == DRIVER_OK || code == DRIVER_OUT_OF_MEMORY) return 0; /* OK: a page is being saved */
    device_notice(device, AIMDO_NOTICE_MAPPING_FAILED);
    return how->obeys_watermark ? 0 : check_driver(code, "map a page");
}

/* ---- These take the locks. ---- */

static int64_t fault(range pages, const urgency *how) {
    aimdo_device *device = pages.vbar->device;
    os_lock(&device->state);
    if (!atomic_load(&device->hooks_trusted) && budget_is_stale(&device->budget)) {
        os_unlock(&device->state);
        aimdo_device_poll(device);
        os_lock(&device->state);
    }
    bool refused = how->obeys_watermark && pages.end > pages.vbar->watermark && !pages.vbar->closed;
    if (refused) note_refusal(pages);
    int64_t signature = refused ? 0 : pin_if_resident(pages);
    os_unlock(&device->state);
    if (signature || refused) return signature;

    driver_scope scope = device_begin_resize(device);
    if (would_wait(pages, how)) scope = map_wait(device, scope);
    signature = back_range(pages, how);
    device_end_resize(device, scope);
    return signature;
}

int64_t aimdo_vbar_fault(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    int status = check_bounds(vbar, offset, size);
    return status == AIMDO_OK ? fault(pages_of(vbar, offset, size), &BY_RANK) : status;
}

int64_t vbar_force(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    return fault(pages_of(vbar, offset, size), &BY_FORCE);
}

bool vbar_fault_would_wait(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    range pages = pages_of(vbar, offset, size);
    os_lock(&vbar->device->state);
    bool maps = pages.end <= vbar->watermark && !signature_of(pages);
    os_unlock(&vbar->device->state);
    if (!maps) return false;
    driver_scope scope = device_begin_resize(vbar->device);
    bool waits = would_wait(pages, &BY_RANK);
    device_end_resize(vbar->device, scope);
    return waits;
}

int64_t vbar_pin_resident(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    os_lock(&vbar->device->state);
    int64_t signature = pin_if_resident(pages_of(vbar, offset, size));
    os_unlock(&vbar->device->state);
    return signature;
}

vbar_presence vbar_peek(aimdo_vbar *vbar, uint64_t offset, uint64_t size, int64_t signature) {
    range pages = pages_of(vbar, offset, size);
    vbar_presence presence = RANGE_ABOVE_WATERMARK;
    os_lock(&vbar->device->state);
    if (pages.end <= vbar->watermark)
        presence = signature && signature == signature_of(pages) ? RANGE_INTACT : RANGE_MAY_STAY;
    os_unlock(&vbar->device->state);
    return presence;
}

int aimdo_vbar_check_pinned(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    int status = check_bounds(vbar, offset, size);
    if (status != AIMDO_OK) return status;
    os_lock(&vbar->device->state);
    status = check_pinned(pages_of(vbar, offset, size));
    os_unlock(&vbar->device->state);
    return status;
}

static int unpin(aimdo_vbar *vbar, uint64_t offset, uint64_t size, int (*check)(range)) {
    int status = check_bounds(vbar, offset, size);
    if (status != AIMDO_OK) return status;
    aimdo_device *device = vbar->device;
    range pages = pages_of(vbar, offset, size);
    os_lock(&device->state);
    if (check) status = check(pages);
    bool overtaken = status == AIMDO_OK && drop_pins(pages);
    os_unlock(&device->state);

    if (overtaken) {
        /* If the pages cannot go now, the next poll takes them. */
        driver_scope scope = device_begin_resize(device);
        evict_above_watermark(vbar);
        device_end_resize(device, scope);
    }
    return status;
}

int aimdo_vbar_unpin(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    return unpin(vbar, offset, size, check_pinned);
}

int aimdo_vbar_unpin_if_pinned(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    return unpin(vbar, offset, size, NULL);
}

int64_t aimdo_range_pin(const aimdo_range *span) {
    aimdo_vbar *vbar = span->vbar;
    if (check_bounds(vbar, span->offset, span->size) || !atomic_load(&vbar->device->hooks_trusted))
        return 0;
    range pages = pages_of(vbar, span->offset, span->size);
    os_lock(&vbar->device->state);
    int64_t signature = pages.end <= vbar->watermark ? pin_if_resident(pages) : 0;
    os_unlock(&vbar->device->state);
    return signature;
}

bool vbar_pin_intact(const aimdo_range *span, int64_t signature) {
    aimdo_vbar *vbar = span->vbar;
    if (!signature || !atomic_load(&vbar->device->hooks_trusted)) return false;
    range pages = pages_of(vbar, span->offset, span->size);
    os_lock(&vbar->device->state);
    bool intact = pages.end <= vbar->watermark && signature_of(pages) == signature;
    if (intact) add_pins(pages);
    vbar->device->faulted = true;
    os_unlock(&vbar->device->state);
    return intact;
}

int aimdo_range_unpin(const aimdo_range *span) {
    aimdo_vbar *vbar = span->vbar;
    if (check_bounds(vbar, span->offset, span->size)) return 0;
    range pages = pages_of(vbar, span->offset, span->size);
    os_lock(&vbar->device->state);
    bool stays = pages.end <= vbar->watermark;
    if (stays) drop_pins(pages);
    os_unlock(&vbar->device->state);
    return stays;
}

int aimdo_vbar_hold(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    int64_t signature = check_bounds(vbar, offset, size);
    for (pageout_outcome room = PAGEOUT_FREED; !signature && room == PAGEOUT_FREED;) {
        pageout_tally before = pageout_take_tally(vbar->device);
        signature = vbar_force(vbar, offset, size);
        room = pageout_await(vbar->device, before);
        if (room != PAGEOUT_FAILED) continue;
        if (signature > 0) aimdo_vbar_unpin(vbar, offset, size);
        pageout_withdraw(vbar->device);
        return fail(AIMDO_PAGEOUT_FAILED, "the pages in its way could not be saved");
    }
    if (signature) return signature > 0 ? AIMDO_OK : (int)signature;
    return fail(AIMDO_EXHAUSTED, "the device has no room for %" PRIu64 " bytes", size);
}
