#ifndef AIMDO_STRESS_H
#define AIMDO_STRESS_H

#include <stdatomic.h>
#include <stdlib.h>

#include "sim.h"

#define MIB (1ULL << 20U)
#define REQUIRE(condition) require(condition, #condition)

void require(bool holds, const char *what);
unsigned next_random(unsigned *state, unsigned bound);
void stress_buffers(aimdo_device *opened, unsigned seed);

#endif
