#include "recovery.h"

#include "vbar.h"

/* Growth that is evicted within this many windows was not worth its uploads. */
#define PAYBACK_WINDOWS 4
#define MAX_SETBACKS 7

void recovery_observe(aimdo_device *device, uint64_t foreign_bytes) {
    uint64_t spare = budget_growth_bytes(&device->budget, foreign_bytes);
    for (aimdo_vbar *vbar = device->top; vbar; vbar = vbar->below)
        vbar->recovery.least_spare_bytes = least(vbar->recovery.least_spare_bytes, spare);
}

void recovery_restart_all(aimdo_device *device) {
    os_lock(&device->state);
    for (aimdo_vbar *vbar = device->top; vbar; vbar = vbar->below)
        vbar->recovery = (recovery){.least_spare_bytes = UINT64_MAX};
    os_unlock(&device->state);
}

/* The first setback is forgiven: it may have been a one-off. */
static uint64_t window_passes(const recovery *history) {
    return history->setbacks ? 1ULL << (history->setbacks - 1) : 1;
}

static void judge_growth(recovery *history) {
    if (history->evicted && history->grew_at) {
        bool wasted = history->pass - history->grew_at <= PAYBACK_WINDOWS * window_passes(history);
        history->setbacks = wasted ? (unsigned)least(history->setbacks + 1, MAX_SETBACKS) : 0;
        history->grew_at = 0;
    }
    history->evicted = false;
}

static void raise_watermark(aimdo_vbar *vbar, uint64_t spare_bytes) {
    uint64_t affordable = spare_bytes / vbar->page_bytes;
    uint64_t reach = 0;
    bool gained = false;
    for (; reach < vbar->page_count; reach++) {
        const page *next = &vbar->pages[reach];
        if (!next->refused || next->state == PAGE_RESIDENT) continue;
        if (affordable == 0) break;
        affordable--;
        gained = reach >= vbar->watermark;
    }
    if (!gained) return;
    vbar->watermark = reach;
    vbar->recovery.grew_at = vbar->recovery.pass;
}

uint64_t aimdo_vbar_lasting_spare_bytes(aimdo_vbar *vbar) {
    budget_refresh(vbar->device);
    os_lock(&vbar->device->state);
    uint64_t spare = vbar->recovery.least_spare_bytes;
    os_unlock(&vbar->device->state);
    return spare;
}

int aimdo_vbar_recover(aimdo_vbar *vbar, uint64_t bonus_bytes) {
    aimdo_device *device = vbar->device;
    driver_scope scope = device_begin_resize(device);
    int status = vbar->closed ? vbar_fail_closed() : budget_measure(device);
    os_lock(&device->state);
    recovery *history = &vbar->recovery;
    history->pass++;
    judge_growth(history);
    if (status == AIMDO_OK && history->pass - history->window_began >= window_passes(history)) {
        raise_watermark(vbar, history->least_spare_bytes + bonus_bytes);
        for (uint64_t i = 0; i < vbar->page_count; i++) vbar->pages[i].refused = false;
        history->window_began = history->pass;
        history->least_spare_bytes = budget_growth_bytes(&device->budget, 0);
    }
    os_unlock(&device->state);
    device_end_resize(device, scope);
    return status;
}
