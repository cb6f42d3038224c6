/* Whether a thread is running an offloaded model, which is when its allocations may overflow. */
#include "aimdo.h"
#include "base/os.h"
#include "device/spill_state.h"

/* Nothing marks the end of a backward pass, or of a method such as a VAE's `decode`. This is longer
 * than their slowest stretch with no weight in it. */
#define AFTER_USE_NS 10000000000ULL

static _Thread_local bool in_call;
static _Thread_local uint64_t used_at_ns, left_at_ns;
static atomic_uint_fast64_t stopped_at_ns;

void aimdo_thread_set_in_call(int now_in_call) {
    in_call = now_in_call != 0;
    used_at_ns = left_at_ns = 0;
}

void aimdo_thread_linger(void) { left_at_ns = os_now_ns(); }

void running_note_use(void) {
    if (!in_call) used_at_ns = os_now_ns();
}

bool running_a_call(void) { return in_call; }

void aimdo_threads_stop_lingering(void) { stopped_at_ns = os_now_ns(); }

static bool is_recent(uint64_t at_ns) {
    return at_ns > stopped_at_ns && os_now_ns() - at_ns < AFTER_USE_NS;
}

int aimdo_thread_runs_a_model(void) { return in_call || is_recent(used_at_ns); }

bool running_a_model(void) { return aimdo_thread_runs_a_model() || is_recent(left_at_ns); }
