/* The driver calls behind one page. Each step is recorded, so that any can fail and be undone.
 * These need `resize`, and return the driver's code. */
#ifndef AIMDO_PAGE_H
#define AIMDO_PAGE_H

#include "residency/page_table.h"

int page_bring_in(aimdo_vbar *vbar, uint64_t index);
/* Gives back whatever backs the page. Its `state` is the caller's to change. */
int page_unwind(aimdo_vbar *vbar, uint64_t index);
/* Makes arriving pages resident. Other threads may write to them from then on. */
void pages_publish(aimdo_vbar *vbar, uint64_t first, uint64_t end);

#endif
