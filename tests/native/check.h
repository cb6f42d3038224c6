/* What the programs in the folders beside this share. build.py builds them. */
#ifndef AIMDO_CHECK_H
#define AIMDO_CHECK_H

#include <stdatomic.h>
#include <stdlib.h>

#include "sim.h"

#define MIB (1ULL << 20U)
#define PAGE_BYTES (2 * MIB)
#define REQUIRE(condition) require(condition, #condition)

extern atomic_int failures;

void require(bool holds, const char *what);
unsigned next_random(unsigned *state, unsigned bound);
/* The simulator holds nothing, and has seen no misuse. */
void require_nothing_left(void);

#endif
