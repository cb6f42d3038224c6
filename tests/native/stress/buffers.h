#ifndef AIMDO_STRESS_BUFFERS_H
#define AIMDO_STRESS_BUFFERS_H

#include "../check.h"

void stress_buffers(aimdo_device *opened, unsigned seed);

#endif
