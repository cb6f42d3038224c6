/* An allocator that torch can be given. Each allocation is a VBAR that stays pinned. */
#include "residency/page_table.h"

void *aimdo_pluggable_allocate(int64_t size, int ordinal, void *stream) {
    (void)stream;
    aimdo_device *device = device_find(ordinal);
    aimdo_vbar *vbar = NULL;
    if (!device || size <= 0 ||
        aimdo_vbar_create(device, (uint64_t)size, device->hardware.granularity_bytes, &vbar))
        return NULL;
    if (aimdo_vbar_hold(vbar, 0, vbar->size) == AIMDO_OK) return (void *)vbar->address;
    aimdo_vbar_destroy(vbar);
    return NULL;
}

void aimdo_pluggable_free(void *address, int64_t size, int ordinal, void *stream) {
    (void)size;
    (void)stream;
    aimdo_device *device = device_find(ordinal);
    if (!device) return;
    os_lock(&device->state);
    aimdo_vbar *vbar = device->top;
    while (vbar && vbar->address != (uintptr_t)address) vbar = vbar->below;
    os_unlock(&device->state);
    /* If it cannot go now, its pages are unpinned, and the next eviction takes them. */
    if (vbar) aimdo_vbar_destroy(vbar);
}
