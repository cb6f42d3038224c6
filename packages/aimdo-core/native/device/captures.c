#include "device/captures.h"

#include "base/spans.h"
#include "device/device.h"

static os_mutex lock;
static spans streams;

/* A thread's number is too small to be a stream's address. */
static uint64_t key_of(const void *stream) {
    uint64_t handle = (uintptr_t)stream;
    return handle == DRIVER_PER_THREAD_STREAM ? handle + aimdo_thread_number() : handle;
}

int captures_begin(int (*begin)(void *stream, int mode), void *stream, int mode) {
    uint64_t key = key_of(stream);
    os_lock(&lock);
    bool known = spans_find(&streams, key, 1) != NULL;
    bool added = !known && spans_add(&streams, key, 1);
    os_unlock(&lock);
    if (!known && !added) return DRIVER_OUT_OF_MEMORY;
    if (added) device_capture_begins();
    int code = begin(stream, mode);
    if (added && code != DRIVER_OK) captures_end(stream);
    return code;
}

void captures_end(void *stream) {
    os_lock(&lock);
    bool was_counted = spans_remove(&streams, key_of(stream)) != 0;
    os_unlock(&lock);
    if (was_counted) device_capture_ends();
}
