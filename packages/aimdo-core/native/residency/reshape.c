#include "residency/reshape.h"

#include "residency/evict.h"

enum { USED = 1, JOINED = 2 };

void shape_add(const aimdo_vbar *vbar, uint8_t *shape, uint64_t offset, uint64_t size) {
    uint64_t first = offset / vbar->page_bytes;
    unsigned later = vbar->reserved ? USED : USED + JOINED;
    for (uint64_t i = first; i * vbar->page_bytes < offset + size; i++)
        shape[i] |= i == first ? USED : later;
}

bool vbar_is_contiguous(const aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    return vbar->reserved ||
           offset + size <= end_joined(vbar, offset / vbar->page_bytes) * vbar->page_bytes;
}

static bool is_joined(uint8_t wanted) { return wanted >= JOINED; }

/* Whether the allocation that has these pages can stay as it is. */
static bool matches(const aimdo_vbar *vbar, const uint8_t *shape, uint64_t first, uint64_t end) {
    for (uint64_t i = first + 1; i < end; i++) {
        if (!is_joined(shape[i])) return false;
    }
    return shape[first] == USED && (end == vbar->page_count || !is_joined(shape[end]));
}

/* Needs `state`. */
static bool mark_misfits(aimdo_vbar *vbar, const uint8_t *shape) {
    for (uint64_t i = 0; i < vbar->page_count; i = end_joined(vbar, i)) {
        if (vbar->pages[i].pins && !matches(vbar, shape, i, end_joined(vbar, i))) return false;
    }
    for (uint64_t i = 0; i < vbar->page_count;) {
        uint64_t end = end_joined(vbar, i);
        for (bool stays = matches(vbar, shape, i, end); i < end; i++) {
            if (stays || !page_may_leave(vbar, i)) continue;
            vbar->pages[i].state = PAGE_LEAVING;
            vbar->leaving_count++;
        }
    }
    return true;
}

int vbar_reshape(aimdo_vbar *vbar, const uint8_t *shape) {
    aimdo_device *device = vbar->device;
    driver_scope scope = device_begin_resize(device);
    os_lock(&device->state);
    bool marked = mark_misfits(vbar, shape);
    bool was_retiring = vbar->retiring;
    vbar->retiring = true;
    os_unlock(&device->state);

    int status = vbar->leaving_count ? evict_leaving(vbar, device_fence()) : AIMDO_OK;

    os_lock(&device->state);
    vbar->retiring = was_retiring;
    for (uint64_t i = 0; marked && status == AIMDO_OK && i < vbar->page_count; i++) {
        /* With virtual memory none changes, and faults may be reading them. */
        if (vbar->pages[i].joined != is_joined(shape[i]))
            vbar->pages[i].joined = is_joined(shape[i]);
    }
    os_unlock(&device->state);
    device_end_resize(device, scope);
    return status == AIMDO_OK ? marked : status;
}
