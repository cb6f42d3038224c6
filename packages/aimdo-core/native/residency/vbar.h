/* A VBAR's page table, and what the transfer engine needs beyond aimdo.h.
 * All fields are guarded by the device's `state`. `closed`, `watermark`, the ranks and a page's
 * `state` change only under `resize` as well, so either lock is enough to read them. */
#ifndef AIMDO_VBAR_H
#define AIMDO_VBAR_H

#include "device/device.h"
#include "residency/recovery.h"

/* A page is arriving or leaving only while `resize` is held. It is being saved for longer. */
typedef enum page_state {
    PAGE_ABSENT,
    PAGE_ARRIVING,
    PAGE_RESIDENT,
    PAGE_SAVING,
    PAGE_LEAVING
} page_state;
/* An absent page has some backing left only where the driver refused to take it back. */
typedef enum page_backing { BACKING_NONE, BACKING_CREATED, BACKING_MAPPED } page_backing;

typedef struct page {
    uint64_t handle;    /* or its address, without virtual memory */
    int64_t generation; /* never reused on a device, so a range's greatest is its signature */
    uint32_t pins;
    uint8_t state;
    uint8_t backing; /* like `handle`, guarded by `resize` alone */
    bool joined;     /* without virtual memory: it is part of the allocation of the page before */
    bool refused;    /* asked for in vain during this recovery window */
} page;

struct aimdo_vbar {
    aimdo_device *device;
    aimdo_vbar *above, *below;
    uint64_t address, size, page_bytes;
    uint64_t page_count, resident_count, leaving_count;
    uint64_t watermark, floor;            /* in pages */
    uint64_t wanted_pages, refused_at_ns; /* the furthest and the last refused fault */
    uint64_t evicted_bytes;
    aimdo_cause cause; /* of the watermark's last fall */
    recovery recovery;
    bool closed;
    bool fixed;    /* its owner counts on `address`, as all but the transfer engine do */
    bool writable; /* its pages must be saved before they go */
    bool retiring; /* its owner is giving pages back, so they do not count as evicted */
    page pages[];
};

static inline bool page_is_idle(const page *self) {
    return self->state == PAGE_RESIDENT && self->pins == 0;
}

/* The first page of the allocation that holds this one. */
static inline uint64_t first_joined(const aimdo_vbar *vbar, uint64_t index) {
    while (index < vbar->page_count && vbar->pages[index].joined) index--;
    return index;
}

/* Just past its last. */
static inline uint64_t end_joined(const aimdo_vbar *vbar, uint64_t index) {
    do index++;
    while (index < vbar->page_count && vbar->pages[index].joined);
    return index;
}

typedef enum vbar_presence { RANGE_ABOVE_WATERMARK, RANGE_MAY_STAY, RANGE_INTACT } vbar_presence;

/* page.c. These need `resize`, and return the driver's code. */
int page_bring_in(aimdo_vbar *vbar, uint64_t index);
/* Gives back whatever backs the page. Its `state` is the caller's to change. */
int page_unwind(aimdo_vbar *vbar, uint64_t index);
/* Makes arriving pages resident. Other threads may write to them from then on. */
void pages_publish(aimdo_vbar *vbar, uint64_t first, uint64_t end);

int vbar_fail_closed(void);
/* For the transfer engine, before any fault: the range must be contiguous, but may move. */
void vbar_allow_moving(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Takes `state`. Without virtual memory it holds only while pinned, and is 0 if not resident. */
uint64_t vbar_address_of(aimdo_vbar *vbar, uint64_t offset);
/* The device's one scratch VBAR, which is only faulted by force. */
int vbar_create_scratch(aimdo_device *device, uint64_t size, uint64_t page_bytes,
                        aimdo_vbar **created);
/* A fault for memory that a computation cannot do without: it ignores the watermark and the
 * ranks, and may use the headroom, but keeps to the limit. */
int64_t vbar_force(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Pins the range only if it is wholly resident. Returns its signature, or 0. */
int64_t vbar_pin_resident(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* RANGE_INTACT if it is below the watermark and still has that signature. Changes nothing. */
vbar_presence vbar_peek(aimdo_vbar *vbar, uint64_t offset, uint64_t size, int64_t signature);
/* Gives back every page as soon as it is unpinned. */
int vbar_retire(aimdo_vbar *vbar);

#endif
