/* Extents that had a place in the system's cache when their weights let go of them. A model that is
 * laid out anew, or that takes turns with another, finds its share of RAM as it left it. */
#ifndef AIMDO_LEFT_EXTENTS_H
#define AIMDO_LEFT_EXTENTS_H

#include "base/status.h"

/* The same bytes of every open file have one number, which `left_extents_number` begins. */
uint64_t left_extents_number(uint64_t file_bytes);
/* A hint. */
void left_extents_add(aimdo_file *file, uint64_t number, uint64_t size);
/* Returns whether just those bytes were there. */
bool left_extents_take(uint64_t number, uint64_t size);
void left_extents_forget(uint64_t number, uint64_t size);
/* Takes some out until the rest fit, and returns the bytes of those. Their files stay open while
 * `drop` runs. */
uint64_t left_extents_trim(uint64_t most_bytes,
                           void (*drop)(aimdo_file *file, uint64_t number, uint64_t size));
/* In a child, where another thread may have been changing them. */
void left_extents_after_fork(void);

#endif
