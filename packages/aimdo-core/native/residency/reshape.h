/* Fits a VBAR's pages to the ranges that its owner still uses. For the transfer engine. */
#ifndef AIMDO_RESHAPE_H
#define AIMDO_RESHAPE_H

#include "residency/page_table.h"

/* Marks a range as used, in a `shape` that has a byte for each page and began as zeros. */
void shape_add(const aimdo_vbar *vbar, uint8_t *shape, uint64_t offset, uint64_t size);
/* Gives back the pages that are not used. Without virtual memory, it also frees and joins anew the
 * allocations that do not match their ranges, so nothing else may fault or unpin meanwhile.
 * Returns 1, or 0 with nothing changed if any such page is pinned. Fences only to free. */
int vbar_reshape(aimdo_vbar *vbar, const uint8_t *shape);
/* Whether the range would have consecutive addresses. */
bool vbar_is_contiguous(const aimdo_vbar *vbar, uint64_t offset, uint64_t size);

#endif
