/* Choosing pages and giving them back. Everything here needs `resize`, and not `state`.
 *
 * Unmapping does not wait for queued kernels, so a batch marks its victims, fences once, and then
 * unmaps. Pinned pages are never victims, nor is any while that fence is impossible. */
#ifndef AIMDO_EVICT_H
#define AIMDO_EVICT_H

#include "residency/page_table.h"

/* The order of eviction, from NULL to NULL: ranked VBARs from the bottom up, then scratch. */
static inline aimdo_vbar *next_to_evict(const aimdo_device *device, const aimdo_vbar *vbar) {
    if (vbar && vbar == device->scratch) return NULL;
    aimdo_vbar *next = vbar ? vbar->above : device->bottom;
    return next ? next : device->scratch;
}

int evict_above_watermarks(aimdo_device *device);
int evict_above_watermark(aimdo_vbar *vbar);
/* Unmaps the pages marked as leaving, or keeps them if `fenced` is a failure. */
int evict_leaving(aimdo_vbar *vbar, int fenced);
/* Needs `state` as well. Returns the bytes of the pages above it that can then leave. */
uint64_t evict_lower_watermark(aimdo_vbar *vbar, uint64_t bytes, uint64_t kept_pages);
/* Lowers watermarks until `bytes` are freed. With `last`, it stops at that VBAR's `kept_pages`. */
void evict_ranked(aimdo_device *device, uint64_t bytes, const aimdo_vbar *last,
                  uint64_t kept_pages);
int evict_scratch(aimdo_device *device);
/* Makes the budget hold once somebody else has allocated `foreign_bytes`. */
void evict_to_budget(aimdo_device *device, uint64_t foreign_bytes);
/* The same, as far as it can without the ring. */
void evict_ranked_to_budget(aimdo_device *device, uint64_t foreign_bytes);
/* Needs `state` alone. What ranked VBARs could give. */
uint64_t evict_possible_bytes(const aimdo_device *device);
/* After a real failure to allocate. False once nothing is left to evict. */
bool evict_anything(aimdo_device *device, uint64_t bytes);
/* Needs no lock. Waits for the pages that brief pins keep above a watermark. Returns whether the
 * device's count of evicted bytes has then passed that figure. */
bool evict_await_unpin(aimdo_device *device, uint64_t evicted_before);

#endif
