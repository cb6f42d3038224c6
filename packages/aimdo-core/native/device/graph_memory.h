/* What a graph allocates from a stream-ordered pool gets addresses as it is captured, but memory
 * only at its first launch. Until then the budget counts that memory as taken, or the weights that
 * the graph reads would fill it. Graphs share their memory, so it counts the largest. */
#ifndef AIMDO_GRAPH_MEMORY_H
#define AIMDO_GRAPH_MEMORY_H

#include "device/device.h"

/* These go round a recording. The second returns what that graph's first launch will take. */
void graph_memory_begin(aimdo_device *device);
uint64_t graph_memory_end(aimdo_device *device);
/* Whether an allocation on that stream would be one of the recorded graph's. */
bool graph_memory_is_recorded(aimdo_device *device, void *stream);
/* Returns whether the graph needs more than it did: it reuses the addresses that it has freed. */
bool graph_memory_add(aimdo_device *device, uint64_t address, uint64_t size);
/* Needs `state`. */
static inline uint64_t graph_memory_owed_bytes(const aimdo_device *device) {
    return greatest(device->graph_memory.recorded_bytes, device->graph_memory.unlaunched_bytes);
}

#endif
