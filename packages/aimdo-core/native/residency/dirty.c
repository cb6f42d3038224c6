#include "residency/dirty.h"

#include <inttypes.h>

#include "host/ram_budget.h"

void dirty_mark(dirty_range *self, aimdo_vbar *vbar, uint64_t offset, uint64_t size,
                uint64_t address, void *host) {
    if (self->is_dirty) return;
    self->vbar = vbar;
    self->offset = offset;
    self->size = size;
    self->address = address;
    self->host = host;
    self->next = vbar->dirty;
    self->link = &vbar->dirty;
    if (self->next) self->next->link = &self->next;
    vbar->dirty = self;
    self->is_dirty = true;
}

void dirty_forget(dirty_range *self) {
    if (!self->is_dirty) return;
    *self->link = self->next;
    if (self->next) self->next->link = self->link;
    self->is_dirty = false;
}

int dirty_write_back(dirty_range *self) {
    if (!self->is_dirty) return AIMDO_OK;
    if (aimdo_capture_active()) return fail(AIMDO_CAPTURING, "a graph capture is under way");
    if (self->host_is_blank && ram_room_in_system(RAM_NEEDED) < (int64_t)self->size) {
        device_notice(self->vbar->device, AIMDO_NOTICE_WRITTEN_WEIGHTS_STAY);
        return fail(AIMDO_EXHAUSTED, "no RAM for a written weight of %" PRIu64 " bytes",
                    self->size);
    }
    int code;
    RETRY(code, driver.download(self->host, self->address, self->size, NULL));
    if (code == DRIVER_OK) RETRY(code, driver.wait_for_stream(NULL));
    if (code != DRIVER_OK) return check_driver(code, "write a weight back");
    self->host_is_blank = false;
    dirty_forget(self);
    return AIMDO_OK;
}

/* Without virtual memory, the first page of an allocation takes the others with it. */
static dirty_range *next_with_page(dirty_range *each, const aimdo_vbar *vbar, uint64_t index) {
    uint64_t begin = first_joined(vbar, index) * vbar->page_bytes;
    uint64_t end = end_joined(vbar, index) * vbar->page_bytes;
    while (each && (each->offset >= end || each->offset + each->size <= begin)) each = each->next;
    return each;
}

int dirty_write_back_page(aimdo_vbar *vbar, uint64_t index) {
    int status = AIMDO_OK;
    for (dirty_range *each = vbar->dirty, *next; each && status == AIMDO_OK; each = next) {
        each = next_with_page(each, vbar, index);
        if (!each) break;
        next = each->next;
        status = dirty_write_back(each);
    }
    return status;
}

bool dirty_keeps_page(const aimdo_vbar *vbar, uint64_t index, int64_t ram_bytes) {
    for (dirty_range *each = vbar->dirty; each; each = each->next) {
        each = next_with_page(each, vbar, index);
        if (!each) break;
        if (aimdo_capture_active() || (each->host_is_blank && ram_bytes < (int64_t)each->size))
            return true;
    }
    return false;
}
