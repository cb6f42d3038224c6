/* Faults and pins: what the transfer engine needs beyond aimdo.h. */
#ifndef AIMDO_FAULT_H
#define AIMDO_FAULT_H

#include "residency/page_table.h"

typedef enum vbar_presence { RANGE_ABOVE_WATERMARK, RANGE_MAY_STAY, RANGE_INTACT } vbar_presence;

/* A fault for memory that a computation cannot do without: it ignores the watermark and the
 * ranks, and may use the headroom, but keeps to the limit. */
int64_t vbar_force(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Whether aimdo_vbar_fault() would now wait as map_wait.h says. */
bool vbar_fault_would_wait(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Needs `resize`, and pages_publish() before that is let go. It neither evicts nor waits, and a
 * refusal leaves no mark. */
bool vbar_bring_in_if_spare(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Pins the range only if it is wholly resident. Returns its signature, or 0. */
int64_t vbar_pin_resident(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* As aimdo_range_pin(), but only if it still has that signature. */
bool vbar_pin_intact(const aimdo_range *span, int64_t signature);
/* RANGE_INTACT if it is below the watermark and still has that signature. Changes nothing. */
vbar_presence vbar_peek(aimdo_vbar *vbar, uint64_t offset, uint64_t size, int64_t signature);

#endif
