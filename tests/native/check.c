#include "check.h"

#include <stdio.h>

atomic_int failures;

void require(bool holds, const char *what) {
    if (holds) return;
    (void)fprintf(stderr, "failed: %s (%s)\n", what, aimdo_last_error());
    failures++;
}

unsigned next_random(unsigned *state, unsigned bound) {
    *state = (*state * 1103515245U) + 12345U;
    return (*state >> 16U) % bound;
}

void require_nothing_left(void) {
    aimdo_sim_info info;
    aimdo_sim_describe(&info);
    REQUIRE(info.violations == 0 && info.loose_locks == 0);
    REQUIRE(info.used_bytes == 0 && info.locked_host_bytes == 0 && info.reservations == 0);
}
