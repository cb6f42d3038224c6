#include "host/left_extents.h"

#include <stdatomic.h>
#include <string.h>

#include "base/os.h"
#include "base/spans.h"

static struct {
    os_mutex lock;
    spans extents; /* each owner is a file */
    uint64_t bytes;
} left;

uint64_t left_extents_number(uint64_t file_bytes) {
    static _Atomic uint64_t next;
    return atomic_fetch_add(&next, file_bytes);
}

void left_extents_add(aimdo_file *file, uint64_t number, uint64_t size) {
    os_lock(&left.lock);
    bool is_new = !spans_find(&left.extents, number, size);
    span *added = is_new ? spans_add(&left.extents, number, size) : NULL;
    if (added) {
        added->owner = (uintptr_t)file;
        left.bytes += size;
    }
    os_unlock(&left.lock);
}

bool left_extents_take(uint64_t number, uint64_t size) {
    os_lock(&left.lock);
    const span *found = spans_find(&left.extents, number, size);
    bool is_same = found && found->address == number && found->size == size;
    if (is_same) left.bytes -= spans_remove(&left.extents, number);
    os_unlock(&left.lock);
    return is_same;
}

void left_extents_forget(uint64_t number, uint64_t size) {
    os_lock(&left.lock);
    while (size) {
        const span *found = spans_find(&left.extents, number, size);
        if (!found) break;
        left.bytes -= spans_remove(&left.extents, found->address);
    }
    os_unlock(&left.lock);
}

uint64_t left_extents_trim(uint64_t most_bytes,
                           void (*drop)(aimdo_file *file, uint64_t number, uint64_t size)) {
    os_lock(&left.lock);
    while (left.bytes > most_bytes) {
        span last = left.extents.sorted[left.extents.count - 1];
        drop((aimdo_file *)(uintptr_t)last.owner, last.address, last.size);
        left.bytes -= spans_remove(&left.extents, last.address);
    }
    uint64_t bytes = left.bytes;
    os_unlock(&left.lock);
    return bytes;
}

void left_extents_after_fork(void) { memset(&left, 0, sizeof left); }
