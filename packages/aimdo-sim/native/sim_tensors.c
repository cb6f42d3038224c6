/* Makes CPU tensors stand for the device's, by hooking the calls of torch's allocator.
 *
 * Freeing one unmaps it, so a pointer that outlives a move crashes, where a GPU would be silent. */
#include <errno.h>
#include <stdlib.h>

#include "allocator/overflow.h"
#include "allocator/pressure.h"
#include "base/spans.h"
#include "sim.h"

/* torch does not say which tensors are meant for the device. The small ones are not worth it. */
#define MIN_COUNTED_BYTES (1U << 20U)

typedef int (*aligned_allocator)(void **address, size_t alignment, size_t size);

static aligned_allocator allocate_on_host;
static os_mutex lock;
static spans counted;
static _Thread_local bool counts_all;

static int attempt(void *opaque) {
    const allocation *request = opaque;
    driver_scope scope;
    driver.enter(&device_find(0)->hardware, &scope);
    sim_calls_for_torch = true;
    int code = sim_allocate(request->size, request->address);
    sim_calls_for_torch = false;
    driver.leave(&device_find(0)->hardware, &scope);
    return code;
}

static void give_back(uint64_t address) {
    if (pressure_takes_free(address, NULL)) return;
    driver_scope scope;
    driver.enter(&device_find(0)->hardware, &scope);
    sim_calls_for_torch = true;
    driver.free(address);
    sim_calls_for_torch = false;
    driver.leave(&device_find(0)->hardware, &scope);
}

static int hook_allocate(void **result, size_t alignment, size_t size) {
    bool is_for_device = counts_all || running_a_call() || aimdo_spill_is_watched();
    if (size < MIN_COUNTED_BYTES || !is_for_device || !device_find(0))
        return allocate_on_host(result, alignment, size);
    uint64_t address = 0;
    allocation request = {0, size, size, true, attempt, &request, .address = &address};
    if (pressure_allocate(&request) != DRIVER_OK) return ENOMEM;
    os_lock(&lock);
    bool added = spans_add(&counted, address, size) != NULL;
    os_unlock(&lock);
    if (added)
        *result = (void *)address;
    else
        give_back(address);
    return added ? 0 : ENOMEM;
}

static void hook_free(void *memory) {
    uint64_t address = (uintptr_t)memory;
    bool is_ours = address && address % os_page_bytes() == 0;
    if (is_ours) {
        os_lock(&lock);
        is_ours = spans_remove(&counted, address) != 0;
        os_unlock(&lock);
    }
    if (is_ours)
        give_back(address);
    else
        free(memory);
}

int aimdo_sim_count_tensors(void) {
    static const char *const MODULES[] = {"libc10.so", NULL};
    void *library = os_loaded_library(MODULES[0]);
    allocate_on_host = library ? (aligned_allocator)os_symbol(library, "posix_memalign") : NULL;
    if (!allocate_on_host) return false;
    os_rebind_import(MODULES, "free", (os_function)hook_free);
    return os_rebind_import(MODULES, "posix_memalign", (os_function)hook_allocate);
}

void aimdo_sim_count_this_thread(int now_counted) { counts_all = now_counted != 0; }

int aimdo_sim_is_counted(uint64_t address) {
    os_lock(&lock);
    bool found = spans_find(&counted, address, 1) != NULL;
    os_unlock(&lock);
    return found;
}
