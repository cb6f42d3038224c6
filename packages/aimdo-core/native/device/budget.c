#include "device/budget.h"

#include "base/os.h"
#include "base/status.h"

/* A measurement takes about 15 us, so this keeps polling under 1% of a burst of faults. */
#define FRESH_NS 2000000U
#define GROWTH_MARGIN_PER_HEADROOM 8

int64_t budget_under_limit_bytes(const budget *budget) {
    return (int64_t)least(budget->limit_bytes, INT64_MAX) - (int64_t)budget->held_bytes;
}

int64_t budget_under_process_limit_bytes(const budget *budget) {
    return (int64_t)least(budget->process_limit_bytes, INT64_MAX) -
           (int64_t)(budget->held_bytes + budget->seen_bytes);
}

int64_t budget_spare_bytes(const budget *budget, uint64_t foreign_bytes) {
    int64_t unused = budget->free_bytes -
                     (int64_t)(budget->headroom_bytes + budget->claimed_bytes + foreign_bytes);
    return lesser(
        unused, lesser(budget_under_limit_bytes(budget), budget_under_process_limit_bytes(budget)));
}

uint64_t budget_growth_bytes(const budget *budget, uint64_t foreign_bytes) {
    uint64_t margin = budget->headroom_bytes / GROWTH_MARGIN_PER_HEADROOM;
    int64_t spare = budget_spare_bytes(budget, foreign_bytes + margin);
    return spare > 0 ? (uint64_t)spare : 0;
}

bool budget_is_stale(const budget *budget) {
    return os_now_ns() - budget->measured_at_ns > FRESH_NS;
}
