#include "residency/pageout.h"

#include <string.h>

#include "residency/evict.h"

/* Saving may allocate, and must not wait for itself. */
static _Thread_local bool saving;

static bool any_due(aimdo_device *device) {
    if (!atomic_load(&device->pageouts.possible) || saving) return false;
    bool due = false;
    os_lock(&device->state);
    for (const aimdo_vbar *vbar = device->top; vbar; vbar = vbar->below) {
        for (uint64_t i = 0; vbar->writable && i < vbar->page_count && !due; i++) {
            const page *next = &vbar->pages[i];
            due = next->state == PAGE_SAVING || next->state == PAGE_LEAVING ||
                  (i >= vbar->watermark && page_is_idle(next));
        }
    }
    os_unlock(&device->state);
    return due;
}

bool pageout_is_due(aimdo_device *device) { return !aimdo_capture_active() && any_due(device); }

/* Needs `state`. Returns the round that will see what is due now. */
static uint64_t ask(pageouts *self) {
    self->wanted = self->begun + 1;
    os_wake_all(&self->changed);
    return self->wanted;
}

void pageout_prompt(aimdo_device *device) {
    bool due = pageout_is_due(device);
    os_lock(&device->state);
    if (due && device->pageouts.seen_due) ask(&device->pageouts);
    device->pageouts.seen_due = due;
    os_unlock(&device->state);
}

pageout_tally pageout_take_tally(aimdo_device *device) {
    return (pageout_tally){atomic_load(&device->pageouts.failures),
                           atomic_load(&device->pageouts.evictions)};
}

static void await_round(aimdo_device *device) {
    pageouts *self = &device->pageouts;
    os_lock(&device->state);
    uint64_t round = ask(self);
    for (uint64_t began = os_now_ns(); self->ended < round && !self->stalled;) {
        uint64_t waited_ns = os_now_ns() - began;
        self->stalled = waited_ns >= self->patience_ns;
        if (!self->stalled)
            os_wait_at_most(&self->changed, &device->state, self->patience_ns - waited_ns);
    }
    if (self->stalled) device_notice(device, AIMDO_NOTICE_PAGEOUT_STALLED);
    os_unlock(&device->state);
}

pageout_outcome pageout_await(aimdo_device *device, pageout_tally before) {
    if (pageout_is_due(device)) await_round(device);
    pageout_tally now = pageout_take_tally(device);
    if (now.failures != before.failures) return PAGEOUT_FAILED;
    return now.evictions != before.evictions ? PAGEOUT_FREED : PAGEOUT_NOTHING;
}

void pageout_withdraw(aimdo_device *device) {
    driver_scope scope = device_begin_resize(device);
    os_lock(&device->state);
    for (aimdo_vbar *vbar = device->top; vbar; vbar = vbar->below) {
        for (uint64_t i = vbar->watermark; vbar->writable && i < vbar->page_count; i++) {
            if (page_is_idle(&vbar->pages[i])) vbar->watermark = i + 1;
        }
    }
    os_unlock(&device->state);
    device_end_resize(device, scope);
}

int aimdo_pageout_serve(aimdo_device *device) {
    pageouts *self = &device->pageouts;
    os_lock(&device->state);
    self->ended = self->begun;
    self->stalled = false;
    os_wake_all(&self->changed);
    while (self->patience_ns && self->wanted <= self->begun)
        os_wait(&self->changed, &device->state);
    bool serving = self->patience_ns > 0;
    self->begun += serving;
    os_unlock(&device->state);
    return serving;
}

void aimdo_pageout_set_patience(aimdo_device *device, uint64_t patience_ns) {
    os_lock(&device->state);
    device->pageouts.patience_ns = patience_ns;
    device->pageouts.stalled = false;
    os_wake_all(&device->pageouts.changed);
    os_unlock(&device->state);
}

static int end_pageout(aimdo_vbar *vbar, const uint8_t *saved) {
    os_lock(&vbar->device->state);
    for (uint64_t i = 0; i < vbar->page_count; i++) {
        page *next = &vbar->pages[i];
        if (next->state != PAGE_SAVING) continue;
        next->state = saved && saved[i] ? PAGE_LEAVING : PAGE_RESIDENT;
        vbar->leaving_count += next->state == PAGE_LEAVING;
        if (next->state == PAGE_LEAVING) continue;
        vbar->watermark = greatest(vbar->watermark, i + 1);
        if (saved) atomic_fetch_add(&vbar->device->pageouts.failures, 1);
    }
    os_unlock(&vbar->device->state);
    return saved ? evict_leaving(vbar, device_fence()) : AIMDO_OK; /* saving may queue copies */
}

int64_t aimdo_pageout_begin(aimdo_vbar *vbar, uint8_t *due) {
    if (!any_due(vbar->device)) return 0;
    driver_scope scope = device_begin_resize(vbar->device);
    int64_t count = 0;
    os_lock(&vbar->device->state);
    vbar->device->pageouts.seen_due = false;
    for (uint64_t i = 0; i < vbar->page_count; i++) {
        due[i] = i >= vbar->watermark && page_is_idle(&vbar->pages[i]);
        if (due[i]) vbar->pages[i].state = PAGE_SAVING;
        count += due[i];
    }
    os_unlock(&vbar->device->state);
    /* What cannot be saved now must be reachable again, or its owner would use a stale copy. */
    bool capturing = aimdo_capture_active();
    int status = count && !capturing ? device_fence() : AIMDO_OK;
    if (status != AIMDO_OK) atomic_fetch_add(&vbar->device->pageouts.failures, 1);
    saving = count && !capturing && status == AIMDO_OK;
    if (count && !saving) {
        end_pageout(vbar, NULL);
        memset(due, 0, vbar->page_count);
    }
    device_end_resize(vbar->device, scope);
    return saving ? count : status;
}

int aimdo_pageout_end(aimdo_vbar *vbar, const uint8_t *saved) {
    saving = false;
    driver_scope scope = device_begin_resize(vbar->device);
    int status = end_pageout(vbar, saved);
    if (status != AIMDO_OK) atomic_fetch_add(&vbar->device->pageouts.failures, 1);
    device_end_resize(vbar->device, scope);
    return status;
}
