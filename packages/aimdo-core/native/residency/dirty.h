/* Ranges of a VBAR that hold the only true copy of their bytes. Each is written back to the host,
 * whole, before any of its pages goes. Everything here needs `resize`. */
#ifndef AIMDO_DIRTY_H
#define AIMDO_DIRTY_H

#include "residency/page_table.h"

typedef struct dirty_range {
    aimdo_vbar *vbar;
    uint64_t offset, size, address;
    void *host;
    /* These two may be read without the lock. */
    atomic_bool is_dirty;
    atomic_bool host_is_blank; /* its pages have never been touched, and so take no RAM yet */
    struct dirty_range *next, **link;
} dirty_range;

/* The range is pinned. */
void dirty_mark(dirty_range *self, aimdo_vbar *vbar, uint64_t offset, uint64_t size,
                uint64_t address, void *host);
void dirty_forget(dirty_range *self);
/* The device has been fenced. After a failure it is still dirty. */
int dirty_write_back(dirty_range *self);
/* The same for all that would go with the page. */
int dirty_write_back_page(aimdo_vbar *vbar, uint64_t index);
/* Whether that would be refused now, with so much room in RAM. */
bool dirty_keeps_page(const aimdo_vbar *vbar, uint64_t index, int64_t ram_bytes);

#endif
