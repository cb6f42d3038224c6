/* Preloaded, so that a scenario can say how much time passes, however busy the machine is. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

#include "../fake_driver.h"

#define NS_PER_SECOND 1000000000U
/* Each reading takes this long, so that a wait with a limit still ends. */
#define TICK_NS 1000U

static _Atomic uint64_t stopped_at_ns;

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved
EXPORT int clock_gettime(clockid_t clock, struct timespec *now) {
    if (clock == CLOCK_MONOTONIC && stopped_at_ns) {
        uint64_t ns = stopped_at_ns += TICK_NS;
        *now = (struct timespec){(time_t)(ns / NS_PER_SECOND), (long)(ns % NS_PER_SECOND)};
        return 0;
    }
    static _Thread_local __typeof__(&clock_gettime) real;
    if (!real) real = (__typeof__(real))dlsym(RTLD_NEXT, __func__);
    return real(clock, now);
}

/* Stops the monotonic clock, or moves it. */
EXPORT void fake_set_clock(uint64_t ns) { stopped_at_ns = ns; }
