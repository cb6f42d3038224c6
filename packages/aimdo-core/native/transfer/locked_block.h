/* Fresh page-locked memory. */
#ifndef AIMDO_LOCKED_BLOCK_H
#define AIMDO_LOCKED_BLOCK_H

#include "host/ram_budget.h"
#include "transfer/transfer.h"

typedef int (*locked_allocator)(uint64_t size, void **address);

/* These two count nothing, need no lock, and return the driver's code. `special` may be NULL. */
int locked_memory_create(uint64_t size, locked_allocator special, aimdo_locked_block *block);
int locked_memory_release(aimdo_locked_block *block);

/* ---- Blocks that count against the limit, and need the transfer lock ---- */

/* Whole pages. False, and all zeros, if the limit, the RAM or the driver refuses. */
bool locked_block_create(transfer *engine, ram_kind kind, uint64_t size, aimdo_locked_block *block);
/* Makes one and frees it, beyond the user's limit, to learn whether the driver has that much. */
bool locked_block_try(transfer *engine, uint64_t size);
/* For these two, nothing queued may read it. The driver's own memory stays locked until it is
 * freed. A failure leaves the block as it was. */
int locked_block_unlock(transfer *engine, aimdo_locked_block *block);
int locked_block_free(transfer *engine, aimdo_locked_block *block);

#endif
