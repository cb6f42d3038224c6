/* What a plugin's hooks call. They run under torch's allocator lock, on any thread, so nothing
 * here touches Python or the transfer lock. Devices that aimdo has not opened are left alone. */
#ifndef AIMDO_PRESSURE_H
#define AIMDO_PRESSURE_H

#include "allocator/allocation.h"

/* Reads a stream-ordered pool's figures, or returns false. */
typedef bool (*pool_reader)(int ordinal, uint64_t *reserved_bytes, uint64_t *used_bytes);

/* Makes room, then attempts the allocation, again and again while it is out of memory and
 * evicting gains something. Then it may overflow into RAM. Returns the driver's code. */
int pressure_allocate(const allocation *request);
/* The same for a stream-ordered pool, which serves nearly every request from what it has. */
int pressure_allocate_pooled(allocation request, void *stream, pool_reader read_pool);
/* Call when a graph's launch found no memory for its allocations, and so ran nothing. */
int pressure_launch_again(int ordinal, int (*attempt)(void *arguments), void *arguments);
/* Call before a free. True if the memory was ours, so that the driver must not hear of it. */
bool pressure_takes_free(uint64_t address, void *stream);
/* Call when somebody else has mapped memory, and is about to use it. That ends a run of
 * pieces. */
void pressure_settle(int ordinal);

#endif
