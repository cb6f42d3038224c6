#include "device/graph_memory.h"

void graph_memory_begin(aimdo_device *device) {
    atomic_store(&device->graph_memory.recording, true);
}

uint64_t graph_memory_end(aimdo_device *device) {
    graph_memory *self = &device->graph_memory;
    os_lock(&device->state);
    atomic_store(&self->recording, false);
    uint64_t bytes = self->recorded_bytes;
    self->unlaunched_bytes = graph_memory_owed_bytes(device);
    self->recorded_bytes = self->addresses.count = 0;
    os_unlock(&device->state);
    return bytes;
}

bool graph_memory_is_recorded(aimdo_device *device, void *stream) {
    return atomic_load(&device->graph_memory.recording) && driver.is_capturing(stream);
}

bool graph_memory_add(aimdo_device *device, uint64_t address, uint64_t size) {
    graph_memory *self = &device->graph_memory;
    uint64_t grain = device->hardware.granularity_bytes;
    uint64_t start = address / grain * grain;
    uint64_t end = round_up(address + size, grain);
    uint64_t known = 0;
    os_lock(&device->state);
    for (const span *met; (met = spans_find(&self->addresses, start, end - start));) {
        start = least(start, met->address);
        end = greatest(end, met->address + met->size);
        known += spans_remove(&self->addresses, met->address);
    }
    spans_add(&self->addresses, start, end - start); /* or it may be counted again */
    self->recorded_bytes += end - start - known;
    os_unlock(&device->state);
    return end - start > known;
}
