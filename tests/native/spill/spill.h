#ifndef AIMDO_SPILL_TEST_H
#define AIMDO_SPILL_TEST_H

#include "../check.h"

#define CAPACITY (16 * MIB)

/* Its card is full but for what a case frees. */
extern aimdo_device *device;
/* A page of it that is held, to move to and from. */
extern uint64_t vram;

aimdo_spill_info spilled(void);
/* As torch's stream-ordered allocator does. 0 if it is refused. */
uint64_t allocate(uint64_t size);
void release(uint64_t address);
bool is_in_ram(uint64_t address);

void stress_spilling(unsigned seed);

#endif
