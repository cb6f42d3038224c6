/* A VBAR's page table. All fields are guarded by the device's `state`. `closed`, `watermark`, the
 * ranks and a page's `state` change only under `resize` as well, so either lock allows a read. */
#ifndef AIMDO_PAGE_TABLE_H
#define AIMDO_PAGE_TABLE_H

#include "device/device.h"
#include "device/hazard.h"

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

/* See recovery.h. */
typedef struct recovery {
    uint64_t least_spare_bytes;        /* in this pass */
    uint64_t window_least_spare_bytes; /* in the window's earlier passes */
    uint64_t pass, window_began;
    uint64_t grew_at, grown_pages, evicted_pages; /* of the growth that is on trial, if any */
    uint64_t wasted_pages;                        /* in the last setback */
    unsigned setbacks;
} recovery;

#define NO_HISTORY                                                                                 \
    ((recovery){.least_spare_bytes = UINT64_MAX, .window_least_spare_bytes = UINT64_MAX})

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
    struct dirty_range *dirty; /* see dirty.h */
    bool closed;
    bool reserved; /* it has addresses. If not, it goes without virtual memory */
    bool fixed;    /* its owner counts on `address`, as all but the transfer engine do */
    bool writable; /* its pages must be saved before they go */
    bool brief;    /* its pins last only while work is being queued */
    bool retiring; /* its owner is giving pages back, so they do not count as evicted */
    page pages[];
};

static inline bool page_is_idle(const page *self) {
    return self->state == PAGE_RESIDENT && self->pins == 0;
}

/* Asking voids all tickets, so that the answer holds. */
static inline bool page_may_leave(const aimdo_vbar *vbar, uint64_t index) {
    uint64_t address = vbar->address + (index * vbar->page_bytes);
    return page_is_idle(&vbar->pages[index]) &&
           !(vbar->reserved && hazard_revoke_over(address, vbar->page_bytes));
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

#endif
