/* How failures travel: a status for the code, and a per-thread message for the person. */
#ifndef AIMDO_STATUS_H
#define AIMDO_STATUS_H

#include "aimdo.h"

/* Drivers fail now and then for no lasting reason, so calls that matter get this many tries. */
#define DRIVER_TRIES 3

/* Multiplying by it spreads a number over the top bits, for a hash. */
#define GOLDEN_RATIO 0x9E3779B97F4A7C15ULL

#define RETRY(code, call)                                                                          \
    for (int tries_ = 1; ((code) = (call)) != 0 && tries_ < DRIVER_TRIES;) tries_++

/* Both return the status, for `return fail(...)`. */
__attribute__((format(printf, 2, 3))) int fail(aimdo_status status, const char *format, ...);
int check_driver(int code, const char *action);

static inline uint64_t round_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step * step;
}

static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

static inline uint64_t greatest(uint64_t a, uint64_t b) { return a > b ? a : b; }

#endif
