/* A VBAR's life, rank and watermark: what other files need beyond aimdo.h. */
#ifndef AIMDO_VBAR_H
#define AIMDO_VBAR_H

#include "residency/page_table.h"

int vbar_fail_closed(void);
/* For the transfer engine, before any fault: the range must be contiguous, but may move. */
void vbar_allow_moving(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Takes `state`. Without virtual memory it holds only while pinned, and is 0 if not resident. */
uint64_t vbar_address_of(aimdo_vbar *vbar, uint64_t offset);
/* The device's one scratch VBAR, which is only faulted by force. */
int vbar_create_scratch(aimdo_device *device, uint64_t size, uint64_t page_bytes,
                        aimdo_vbar **created);
/* Gives back every page as soon as it is unpinned. */
int vbar_retire(aimdo_vbar *vbar);

#endif
