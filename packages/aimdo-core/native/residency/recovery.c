#include "residency/recovery.h"

/* Growth that is evicted within this many windows was not worth its uploads. */
#define PAYBACK_WINDOWS 4
#define MAX_SETBACKS 7
/* A gain of this many times the last waste has another cause. */
#define GAIN_PER_WASTE 4

void recovery_observe(aimdo_device *device, uint64_t foreign_bytes) {
    uint64_t spare = budget_growth_bytes(&device->budget, foreign_bytes);
    for (aimdo_vbar *vbar = device->top; vbar; vbar = vbar->below)
        vbar->recovery.least_spare_bytes = least(vbar->recovery.least_spare_bytes, spare);
}

void recovery_restart_all(aimdo_device *device) {
    os_lock(&device->state);
    for (aimdo_vbar *vbar = device->top; vbar; vbar = vbar->below) vbar->recovery = NO_HISTORY;
    os_unlock(&device->state);
}

/* The first setback is forgiven: it may have been a one-off. */
static uint64_t window_passes(const recovery *history) {
    return history->setbacks ? 1ULL << (history->setbacks - 1) : 1;
}

static void judge_growth(recovery *history) {
    if (!history->grew_at) return;
    if (history->pass - history->grew_at > PAYBACK_WINDOWS * window_passes(history)) {
        history->setbacks = 0;
        history->grew_at = 0;
    } else if (2 * history->evicted_pages >= history->grown_pages) {
        history->setbacks = (unsigned)least(history->setbacks + 1, MAX_SETBACKS);
        history->wasted_pages = history->grown_pages;
        history->grew_at = 0;
    }
}

typedef struct growth {
    uint64_t watermark, gained_pages;
} growth;

static growth plan_growth(const aimdo_vbar *vbar, uint64_t spare_bytes) {
    uint64_t affordable = spare_bytes / vbar->page_bytes;
    growth plan = {0};
    for (; plan.watermark < vbar->page_count; plan.watermark++) {
        const page *next = &vbar->pages[plan.watermark];
        if (!next->refused || next->state == PAGE_RESIDENT) continue;
        if (affordable == 0) break;
        affordable--;
        plan.gained_pages += plan.watermark >= vbar->watermark;
    }
    return plan;
}

static void end_window(aimdo_vbar *vbar, growth plan) {
    recovery *history = &vbar->recovery;
    if (plan.gained_pages) {
        if (!history->grew_at) {
            history->grew_at = history->pass;
            history->grown_pages = history->evicted_pages = 0;
        }
        history->grown_pages += plan.gained_pages;
        vbar->watermark = plan.watermark;
    }
    for (uint64_t i = 0; i < vbar->page_count; i++) vbar->pages[i].refused = false;
    history->window_began = history->pass;
    history->window_least_spare_bytes = UINT64_MAX;
}

uint64_t recovery_lasting_spare_bytes(const recovery *history) {
    return least(history->least_spare_bytes, history->window_least_spare_bytes);
}

void recovery_end_pass(aimdo_vbar *vbar, uint64_t bonus_bytes) {
    recovery *history = &vbar->recovery;
    history->pass++;
    judge_growth(history);
    history->window_least_spare_bytes = recovery_lasting_spare_bytes(history);
    growth prompt = {0};
    if (history->setbacks) prompt = plan_growth(vbar, history->least_spare_bytes + bonus_bytes);
    if (history->setbacks && prompt.gained_pages >= GAIN_PER_WASTE * history->wasted_pages) {
        history->setbacks = 0;
        history->grew_at = 0;
        end_window(vbar, prompt);
    } else if (history->pass - history->window_began >= window_passes(history)) {
        end_window(vbar, plan_growth(vbar, history->window_least_spare_bytes + bonus_bytes));
    }
    history->least_spare_bytes = budget_growth_bytes(&vbar->device->budget, 0);
}
