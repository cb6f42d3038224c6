/* A fill that is held stands for a long kernel, and shows which calls wait for one. */
#include "base/spans.h"
#include "fake_hip.h"

static os_mutex lock;
static os_cond released;
static bool held, running;
static hipStream_t busy_stream;
static spans later_events;
static _Atomic int waiters;

/* As in the stand-in for the kernel driver, in tests/real_hip. */
EXPORT void gpu_hold_fills(int now) {
    os_lock(&lock);
    held = now != 0;
    running = running && held;
    /* Or a new event at the address of one of these would wait for the next kernel. */
    if (!running) later_events.count = 0;
    os_wake_all(&released);
    os_unlock(&lock);
}

API hipMemsetAsync(void *address, int value, size_t size, hipStream_t stream) {
    (void)address;
    (void)value;
    (void)size;
    os_lock(&lock);
    int code = held && !running ? 0 : fake_violation(); /* it is good for nothing else */
    running = held;
    busy_stream = stream;
    os_unlock(&lock);
    return answer(code);
}

static bool is_busy(hipStream_t stream) {
    os_lock(&lock);
    bool busy = running && stream == busy_stream;
    os_unlock(&lock);
    return busy;
}

API hipStreamQuery(hipStream_t stream) {
    if (stream || !sim_entered) return answer(fake_violation());
    return answer(is_busy(stream) ? hipErrorNotReady : 0);
}

void await_any_kernel(void) {
    os_lock(&lock);
    while (running) {
        waiters++;
        os_wait(&released, &lock);
        waiters--;
    }
    os_unlock(&lock);
}

EXPORT int fake_kernel_waiters(void) { return waiters; }

void await_kernel_on(hipStream_t stream) {
    if (is_busy(stream)) await_any_kernel();
}

void note_event(hipEvent_t event, hipStream_t stream) {
    os_lock(&lock);
    spans_remove(&later_events, (uintptr_t)event);
    if (running && stream == busy_stream) spans_add(&later_events, (uintptr_t)event, 1);
    os_unlock(&lock);
}

bool follows_kernel(hipEvent_t event) {
    os_lock(&lock);
    bool follows = running && spans_find(&later_events, (uintptr_t)event, 1);
    os_unlock(&lock);
    return follows;
}
