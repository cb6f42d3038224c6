#ifndef AIMDO_WRITTEN_TEST_H
#define AIMDO_WRITTEN_TEST_H

#include "../check.h"

/* `how` is "mapped", "plain" without virtual memory, or "threads" for the last case alone. */
void write_weights(aimdo_device *opened, const char *scratch_path, const char *how);

#endif
