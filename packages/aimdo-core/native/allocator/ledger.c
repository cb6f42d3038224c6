#include "allocator/ledger.h"

#include <stdlib.h>

#include "residency/poll.h"

#define BUCKET_BITS 14U

typedef struct entry {
    uint64_t address, size;
    aimdo_device *device;
    struct entry *next;
} entry;

static os_mutex lock;
static entry *buckets[1U << BUCKET_BITS];
static atomic_bool ever_used;

static entry **bucket_of(uint64_t address) {
    return &buckets[(address * GOLDEN_RATIO) >> (64U - BUCKET_BITS)];
}

void ledger_expect(aimdo_device *device, int64_t size) {
    device->budget.seen_bytes += (uint64_t)size;
}

bool ledger_would_overflow(aimdo_device *device, uint64_t size) {
    if (!atomic_load(&ever_used)) return false;
    os_lock(&device->state);
    bool over = device->budget.held_bytes &&
                budget_under_process_limit_bytes(&device->budget) < (int64_t)size;
    os_unlock(&device->state);
    return over;
}

static void remove_entry(entry **link) {
    entry *removed = *link;
    *link = removed->next;
    ledger_expect(removed->device, -(int64_t)removed->size);
    free(removed);
}

static void remove_address(uint64_t address) {
    entry **link = bucket_of(address);
    while (*link && (*link)->address != address) link = &(*link)->next;
    if (*link) remove_entry(link);
}

void ledger_add(aimdo_device *device, uint64_t address, uint64_t size) {
    if (!atomic_load(&ever_used)) return;
    os_lock(&lock);
    remove_address(address); /* it may have been freed where no hook saw it */
    /* Without an entry, the allocation still shows in the device's free memory. */
    entry *added = device->budget.process_limit_bytes == UINT64_MAX ? NULL : malloc(sizeof *added);
    if (added) {
        *added = (entry){address, size, device, *bucket_of(address)};
        *bucket_of(address) = added;
        ledger_expect(device, (int64_t)size);
    }
    os_unlock(&lock);
}

void ledger_remove(uint64_t address) {
    if (!atomic_load(&ever_used)) return;
    os_lock(&lock);
    remove_address(address);
    os_unlock(&lock);
}

int aimdo_device_set_process_limit(aimdo_device *device, uint64_t limit_bytes) {
    atomic_store(&ever_used, true);
    driver_scope scope = device_begin_resize(device);
    os_lock(&lock);
    for (unsigned i = 0; limit_bytes == UINT64_MAX && i < 1U << BUCKET_BITS; i++) {
        for (entry **link = &buckets[i]; *link;) {
            if ((*link)->device == device)
                remove_entry(link);
            else
                link = &(*link)->next;
        }
    }
    os_lock(&device->state);
    device->budget.process_limit_bytes = limit_bytes;
    os_unlock(&device->state);
    os_unlock(&lock);
    device_end_resize(device, scope);
    return poll_device(device, AIMDO_CAUSE_SETTING);
}
