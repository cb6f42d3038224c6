#include "residency/vbar.h"

#include <inttypes.h>
#include <stdlib.h>

#include "residency/evict.h"
#include "residency/measure.h"
#include "residency/neighbours.h"
#include "residency/page.h"
#include "residency/recovery.h"

#define MAX_VBAR_BYTES (1ULL << 46U)

int vbar_fail_closed(void) { return fail(AIMDO_CLOSED, "the VBAR is closed"); }

static void unlink_vbar(aimdo_vbar *vbar) {
    aimdo_device *device = vbar->device;
    *(vbar->above ? &vbar->above->below : &device->top) = vbar->below;
    *(vbar->below ? &vbar->below->above : &device->bottom) = vbar->above;
}

static void link_vbar(aimdo_vbar *vbar, aimdo_vbar *above, aimdo_vbar *below) {
    vbar->above = above;
    vbar->below = below;
    *(above ? &above->below : &vbar->device->top) = vbar;
    *(below ? &below->above : &vbar->device->bottom) = vbar;
}

static void rank_first(aimdo_vbar *vbar) { link_vbar(vbar, NULL, vbar->device->top); }

static void become_scratch(aimdo_vbar *vbar) { vbar->device->scratch = vbar; }

static int reserve(aimdo_vbar *vbar) {
    int code;
    RETRY(code, driver.reserve(vbar->page_count * vbar->page_bytes, &vbar->address));
    vbar->reserved = code == DRIVER_OK;
    return code;
}

/* Where allocations need the same addresses, enough for the whole card are kept back. */
static int reserve_if_plenty(aimdo_vbar *vbar) {
    const driver_device *hardware = &vbar->device->hardware;
    uint64_t kept_bytes = round_up(hardware->total_bytes, hardware->granularity_bytes);
    uint64_t kept = 0;
    int code = DRIVER_OK;
    int undone;
    if (hardware->shares_addresses) RETRY(code, driver.reserve(kept_bytes, &kept));
    if (code == DRIVER_OK) code = reserve(vbar);
    if (kept) RETRY(undone, driver.unreserve(kept, kept_bytes));
    if (code != DRIVER_OUT_OF_MEMORY && code != DRIVER_NO_ADDRESSES) return code;
    vbar->address = 0;
    device_notice(vbar->device, AIMDO_NOTICE_FEW_ADDRESSES);
    return DRIVER_OK;
}

static int create(aimdo_device *device, uint64_t size, uint64_t page_bytes,
                  int (*find_addresses)(aimdo_vbar *), void (*add_to_device)(aimdo_vbar *),
                  aimdo_vbar **created) {
    if (size == 0 || size > MAX_VBAR_BYTES)
        return fail(AIMDO_MISUSE, "a VBAR's size must be from 1 byte to 64 TiB");
    if (page_bytes == 0 || page_bytes > MAX_VBAR_BYTES ||
        page_bytes % device->hardware.granularity_bytes)
        return fail(AIMDO_MISUSE, "pages must be a multiple of %" PRIu64 " bytes",
                    device->hardware.granularity_bytes);
    uint64_t page_count = round_up(size, page_bytes) / page_bytes;
    aimdo_vbar *vbar = calloc(1, sizeof *vbar + (page_count * sizeof(page)));
    if (!vbar) return fail(AIMDO_EXHAUSTED, "no host memory for a page table");
    vbar->device = device;
    vbar->size = size;
    vbar->page_bytes = page_bytes;
    vbar->page_count = vbar->watermark = page_count;
    vbar->recovery = NO_HISTORY;
    vbar->fixed = true;

    driver_scope scope = device_begin_resize(device);
    int code = device->hardware.virtual_memory ? find_addresses(vbar) : DRIVER_OK;
    if (code == DRIVER_OK) {
        os_lock(&device->state);
        add_to_device(vbar);
        os_unlock(&device->state);
        *created = vbar;
    } else {
        free(vbar);
    }
    device_end_resize(device, scope);
    return check_driver(code, "reserve device addresses");
}

int aimdo_vbar_create(aimdo_device *device, uint64_t size, uint64_t page_bytes,
                      aimdo_vbar **created) {
    return create(device, size, page_bytes, reserve, rank_first, created);
}

int aimdo_vbar_create_movable(aimdo_device *device, uint64_t size, uint64_t page_bytes,
                              aimdo_vbar **created) {
    return create(device, size, page_bytes, reserve_if_plenty, rank_first, created);
}

int vbar_create_scratch(aimdo_device *device, uint64_t size, uint64_t page_bytes,
                        aimdo_vbar **created) {
    int status = create(device, size, page_bytes, reserve_if_plenty, become_scratch, created);
    if (status == AIMDO_OK) vbar_allow_moving(*created, 0, size);
    return status;
}

void vbar_allow_moving(aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    if (vbar->reserved) return;
    os_lock(&vbar->device->state);
    vbar->fixed = false;
    for (uint64_t i = (offset / vbar->page_bytes) + 1; i * vbar->page_bytes < offset + size; i++)
        vbar->pages[i].joined = true;
    os_unlock(&vbar->device->state);
}

uint64_t vbar_address_of(aimdo_vbar *vbar, uint64_t offset) {
    if (vbar->reserved) return vbar->address + offset;
    const page *holder = &vbar->pages[offset / vbar->page_bytes];
    os_lock(&vbar->device->state);
    uint64_t address =
        holder->state == PAGE_RESIDENT ? holder->handle + (offset % vbar->page_bytes) : 0;
    os_unlock(&vbar->device->state);
    return address;
}

/* Applies `change` under both locks, then evicts whatever it left above the watermark. */
static int adjust(aimdo_vbar *vbar, void (*change)(aimdo_vbar *, uint64_t), uint64_t argument) {
    aimdo_device *device = vbar->device;
    driver_scope scope = device_begin_resize(device);
    int status = vbar->closed ? vbar_fail_closed() : AIMDO_OK;
    if (status == AIMDO_OK) {
        os_lock(&device->state);
        change(vbar, argument);
        os_unlock(&device->state);
        status = evict_above_watermark(vbar);
    }
    device_end_resize(device, scope);
    return status;
}

static uint64_t pages_for(const aimdo_vbar *vbar, uint64_t bytes) {
    return round_up(least(bytes, vbar->size), vbar->page_bytes) / vbar->page_bytes;
}

static void move_watermark(aimdo_vbar *vbar, uint64_t bytes) {
    vbar->watermark = pages_for(vbar, bytes);
    vbar->cause = AIMDO_CAUSE_REQUEST;
}

static void move_floor(aimdo_vbar *vbar, uint64_t bytes) { vbar->floor = pages_for(vbar, bytes); }

static void shed(aimdo_vbar *vbar, uint64_t bytes) { evict_lower_watermark(vbar, bytes, 0); }

static void set_writable(aimdo_vbar *vbar, uint64_t writable) { vbar->writable = writable != 0; }

static void set_brief(aimdo_vbar *vbar, uint64_t brief) { vbar->brief = brief != 0; }

static void promote(aimdo_vbar *vbar, uint64_t watermark_bytes) {
    unlink_vbar(vbar);
    rank_first(vbar);
    move_watermark(vbar, watermark_bytes);
}

static void demote(aimdo_vbar *vbar, uint64_t unused) {
    (void)unused;
    unlink_vbar(vbar);
    link_vbar(vbar, vbar->device->bottom, NULL);
}

static void retire(aimdo_vbar *vbar, uint64_t watermark_bytes) {
    vbar->retiring = true;
    vbar->writable = false;
    move_watermark(vbar, watermark_bytes);
}

int aimdo_vbar_prioritize(aimdo_vbar *vbar) { return adjust(vbar, promote, vbar->size); }

int aimdo_vbar_deprioritize(aimdo_vbar *vbar) { return adjust(vbar, demote, 0); }

int aimdo_vbar_set_watermark(aimdo_vbar *vbar, uint64_t watermark_bytes) {
    return adjust(vbar, move_watermark, watermark_bytes);
}

int aimdo_vbar_set_floor(aimdo_vbar *vbar, uint64_t floor_bytes) {
    return adjust(vbar, move_floor, floor_bytes);
}

int aimdo_vbar_shed(aimdo_vbar *vbar, uint64_t bytes) { return adjust(vbar, shed, bytes); }

int aimdo_vbar_make_brief(aimdo_vbar *vbar) { return adjust(vbar, set_brief, 1); }

int aimdo_vbar_make_writable(aimdo_vbar *vbar) {
    atomic_store(&vbar->device->pageouts.possible, true);
    return adjust(vbar, set_writable, 1);
}

int vbar_retire(aimdo_vbar *vbar) { return adjust(vbar, retire, 0); }

uint64_t aimdo_vbar_lasting_spare_bytes(aimdo_vbar *vbar) {
    measure_afresh(vbar->device);
    os_lock(&vbar->device->state);
    uint64_t spare = recovery_lasting_spare_bytes(&vbar->recovery);
    os_unlock(&vbar->device->state);
    return spare;
}

int aimdo_vbar_recover(aimdo_vbar *vbar, uint64_t bonus_bytes) {
    aimdo_device *device = vbar->device;
    driver_scope scope = device_begin_resize(device);
    int status = vbar->closed ? vbar_fail_closed() : measure_budget(device);
    os_lock(&device->state);
    if (status == AIMDO_OK) recovery_end_pass(vbar, bonus_bytes);
    os_unlock(&device->state);
    device_end_resize(device, scope);
    return status;
}

void aimdo_vbar_describe(aimdo_vbar *vbar, aimdo_vbar_info *info) {
    os_lock(&vbar->device->state);
    *info = (aimdo_vbar_info){
        .address = vbar->address,
        .watermark_bytes = least(vbar->watermark * vbar->page_bytes, vbar->size),
        .resident_bytes = vbar->resident_count * vbar->page_bytes,
        .evicted_bytes = vbar->evicted_bytes,
    };
    for (uint64_t i = 0; vbar->watermark < vbar->page_count && i < vbar->page_count; i++) {
        if (vbar->pages[i].refused && vbar->pages[i].state != PAGE_RESIDENT)
            info->lacking_bytes += vbar->page_bytes;
    }
    os_unlock(&vbar->device->state);
}

static bool is_backed(const page *self) {
    return self->state == PAGE_RESIDENT || self->state == PAGE_SAVING;
}

void aimdo_vbar_list_pages(aimdo_vbar *vbar, uint8_t *flags) {
    os_lock(&vbar->device->state);
    for (uint64_t i = 0; i < vbar->page_count; i++)
        flags[i] = is_backed(&vbar->pages[i]) ? 1 + (2 * (vbar->pages[i].pins > 0)) : 0;
    os_unlock(&vbar->device->state);
}

static int close_vbar(aimdo_vbar *vbar) {
    aimdo_device *device = vbar->device;
    if (vbar->closed) return AIMDO_OK;
    os_lock(&device->state);
    retire(vbar, 0);
    for (uint64_t i = 0; i < vbar->page_count; i++) vbar->pages[i].pins = 0;
    os_unlock(&device->state);

    int status = evict_above_watermark(vbar);
    if (vbar->resident_count)
        return status ? status : fail(AIMDO_IN_USE, "the VBAR is being paged out");
    int code = DRIVER_OK;
    for (uint64_t i = 0; i < vbar->page_count && code == DRIVER_OK; i++)
        code = page_unwind(vbar, i);
    if (code == DRIVER_OK && vbar->reserved)
        RETRY(code, driver.unreserve(vbar->address, vbar->page_count * vbar->page_bytes));
    if (code != DRIVER_OK) return check_driver(code, "free a VBAR");

    os_lock(&device->state);
    vbar->closed = true;
    if (device->scratch == vbar)
        device->scratch = NULL;
    else
        unlink_vbar(vbar);
    (void)neighbours_consult(device); /* or they keep leaving room for what it lacked */
    os_unlock(&device->state);
    return AIMDO_OK;
}

int aimdo_vbar_close(aimdo_vbar *vbar) {
    driver_scope scope = device_begin_resize(vbar->device);
    int status = close_vbar(vbar);
    device_end_resize(vbar->device, scope);
    return status;
}

int aimdo_vbar_destroy(aimdo_vbar *vbar) {
    int status = aimdo_vbar_close(vbar);
    if (status == AIMDO_OK) free(vbar);
    return status;
}

int aimdo_device_audit(aimdo_device *device) {
    driver_scope scope = device_begin_resize(device);
    os_lock(&device->state);
    uint64_t held_bytes = 0;
    uint64_t miscounted = 0;
    for (aimdo_vbar *vbar = next_to_evict(device, NULL); vbar; vbar = next_to_evict(device, vbar)) {
        uint64_t resident = 0;
        for (uint64_t i = 0; i < vbar->page_count; i++) {
            resident += is_backed(&vbar->pages[i]);
            miscounted += vbar->pages[i].pins && vbar->pages[i].state != PAGE_RESIDENT;
        }
        miscounted += resident != vbar->resident_count;
        held_bytes += resident * vbar->page_bytes;
    }
    int status = AIMDO_OK;
    if (miscounted || held_bytes != device->budget.held_bytes)
        status = fail(AIMDO_MISUSE, "%" PRIu64 " miscounts; %" PRIu64 " bytes, not %" PRIu64,
                      miscounted, held_bytes, device->budget.held_bytes);
    os_unlock(&device->state);
    device_end_resize(device, scope);
    return status;
}
