#include "residency/page.h"

#include "residency/measure.h"

static uint64_t address_of(const aimdo_vbar *vbar, uint64_t index) {
    return vbar->address + (index * vbar->page_bytes);
}

/* Without virtual memory, the first of a run of joined pages holds the allocation for them all. */
static int try_allocating(aimdo_vbar *vbar, uint64_t index) {
    page *self = &vbar->pages[index];
    int code = DRIVER_OK;
    if (self->joined)
        self->handle = self[-1].handle + vbar->page_bytes;
    else
        code = driver.allocate((end_joined(vbar, index) - index) * vbar->page_bytes, &self->handle);
    if (code == DRIVER_OK) self->backing = BACKING_MAPPED;
    return code;
}

static int free_allocation(aimdo_vbar *vbar, uint64_t index) {
    page *self = &vbar->pages[index];
    int code = DRIVER_OK;
    if (self->backing == BACKING_NONE || (self->joined && self[-1].backing != BACKING_NONE))
        return DRIVER_OK;
    if (!self->joined) RETRY(code, driver.free(self->handle));
    if (code == DRIVER_OK) self->backing = BACKING_NONE;
    return code;
}

static int unmap_and_release(aimdo_vbar *vbar, uint64_t index) {
    page *self = &vbar->pages[index];
    int code = DRIVER_OK;
    if (self->backing == BACKING_MAPPED) {
        RETRY(code, driver.unmap_page(address_of(vbar, index), vbar->page_bytes));
        if (code == DRIVER_OK) self->backing = BACKING_CREATED;
    }
    if (self->backing == BACKING_CREATED) {
        RETRY(code, driver.release_page(self->handle));
        if (code == DRIVER_OK) self->backing = BACKING_NONE;
    }
    return code;
}

int page_unwind(aimdo_vbar *vbar, uint64_t index) {
    int code = (vbar->reserved ? unmap_and_release : free_allocation)(vbar, index);
    if (code != DRIVER_OK) device_notice(vbar->device, AIMDO_NOTICE_RELEASE_FAILED);
    return code;
}

static int try_backing(aimdo_vbar *vbar, uint64_t index) {
    const driver_device *hardware = &vbar->device->hardware;
    page *self = &vbar->pages[index];
    int code = page_unwind(vbar, index);
    if (code != DRIVER_OK) return code;
    code = driver.create_page(hardware, vbar->page_bytes, &self->handle);
    if (code == DRIVER_OK) {
        self->backing = BACKING_CREATED;
        code = driver.map_page(address_of(vbar, index), vbar->page_bytes, self->handle);
    }
    if (code == DRIVER_OK) {
        self->backing = BACKING_MAPPED;
        code = driver.enable_page(hardware, address_of(vbar, index), vbar->page_bytes);
    }
    if (code != DRIVER_OK) page_unwind(vbar, index);
    return code;
}

int page_bring_in(aimdo_vbar *vbar, uint64_t index) {
    aimdo_device *device = vbar->device;
    int code;
    RETRY(code, (vbar->reserved ? try_backing : try_allocating)(vbar, index));
    if (code != DRIVER_OK) return code;
    os_lock(&device->state);
    vbar->pages[index].state = PAGE_ARRIVING;
    measure_charge(device, (int64_t)vbar->page_bytes);
    os_unlock(&device->state);
    return DRIVER_OK;
}

void pages_publish(aimdo_vbar *vbar, uint64_t first, uint64_t end) {
    aimdo_device *device = vbar->device;
    while (first < end && vbar->pages[first].state != PAGE_ARRIVING) first++;
    if (first == end) return;
    device_settle(device);
    os_lock(&device->state);
    for (page *next = &vbar->pages[first]; next < &vbar->pages[end]; next++) {
        if (next->state != PAGE_ARRIVING) continue;
        next->generation = ++device->generation;
        next->state = PAGE_RESIDENT;
        vbar->resident_count++;
    }
    os_unlock(&device->state);
}
