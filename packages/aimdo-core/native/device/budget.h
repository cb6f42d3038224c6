/* How many more bytes may we hold? Free memory is measured rarely and projected in between. */
#ifndef AIMDO_BUDGET_H
#define AIMDO_BUDGET_H

#include <stdbool.h>
#include <stdint.h>

typedef struct budget {
    uint64_t limit_bytes;
    uint64_t headroom_bytes;
    uint64_t held_bytes;
    uint64_t claimed_bytes, awaited_bytes; /* by neighbours, and from them */
    uint64_t process_limit_bytes;
    _Atomic uint64_t seen_bytes; /* see allocator/ledger.h; frees change it without `resize` */
    int64_t free_bytes;
    uint64_t measured_at_ns;
    uint64_t others_bytes; /* what the rest of the process held, when last nothing was paged out */
} budget;

/* These need the `state` lock. `foreign_bytes` is what somebody else is about to allocate. */

/* The least of what the limits and the headroom allow. Negative when we hold too much. */
int64_t budget_spare_bytes(const budget *budget, uint64_t foreign_bytes);
/* The same with a margin, so that growing does not end in an eviction. */
uint64_t budget_growth_bytes(const budget *budget, uint64_t foreign_bytes);
int64_t budget_under_limit_bytes(const budget *budget);
int64_t budget_under_process_limit_bytes(const budget *budget);
bool budget_is_stale(const budget *budget);

#endif
