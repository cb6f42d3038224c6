/* What the hooks and other callers may ask, and Python seldom does. Each gets a sound answer. */
#include <string.h>

#include "../check.h"
#include "allocator/ledger.h"
#include "allocator/planner.h"
#include "allocator/pressure.h"
#include "device/captures.h"
#include "residency/page_table.h"

#define CAPACITY (32 * MIB)
#define UNOPENED 5
/* More than the ledger has buckets. */
#define MANY_ALLOCATIONS 20000U

static aimdo_device *device, *second;

static aimdo_device_info described(aimdo_device *which) {
    aimdo_device_info info;
    aimdo_device_describe(which, &info);
    return info;
}

static void sizes_and_devices_out_of_range(void) {
    aimdo_device *none = NULL;
    REQUIRE(aimdo_device_open(-1, &none) == AIMDO_MISUSE);
    REQUIRE(aimdo_device_open(MAX_DEVICES, &none) == AIMDO_MISUSE);
    REQUIRE(!none && !device_find(-1) && !device_find(MAX_DEVICES));
    aimdo_vbar *vbar = NULL;
    REQUIRE(aimdo_vbar_create(device, 0, PAGE_BYTES, &vbar) == AIMDO_MISUSE);
    REQUIRE(aimdo_vbar_create(device, UINT64_MAX, PAGE_BYTES, &vbar) == AIMDO_MISUSE);
    REQUIRE(aimdo_vbar_create(device, MIB, 0, &vbar) == AIMDO_MISUSE);
    REQUIRE(aimdo_vbar_create(device, MIB, PAGE_BYTES + 1, &vbar) == AIMDO_MISUSE);
    REQUIRE(aimdo_vbar_create(device, MIB, 1ULL << 60U, &vbar) == AIMDO_MISUSE);
    REQUIRE(!vbar);
}

static void driver_codes_keep_their_meaning(void) {
    REQUIRE(check_driver(DRIVER_CAPTURING, "wait") == AIMDO_CAPTURING);
    REQUIRE(strstr(aimdo_last_error(), "wait during a graph capture") != NULL);
    REQUIRE(check_driver(DRIVER_NO_ADDRESSES, "reserve") == AIMDO_EXHAUSTED);
}

static void pluggable_allocator(void) {
    REQUIRE(!aimdo_pluggable_allocate(MIB, UNOPENED, NULL));
    REQUIRE(!aimdo_pluggable_allocate(0, 0, NULL));
    REQUIRE(!aimdo_pluggable_allocate(INT64_MAX, 0, NULL));
    REQUIRE(!aimdo_pluggable_allocate(2 * CAPACITY, 0, NULL));
    void *older = aimdo_pluggable_allocate(MIB, 0, NULL);
    void *newer = aimdo_pluggable_allocate(MIB, 0, NULL);
    aimdo_pluggable_free(older, MIB, UNOPENED, NULL);
    aimdo_pluggable_free(NULL, MIB, 0, NULL);
    REQUIRE(older && newer && described(device).held_bytes == 2 * PAGE_BYTES);
    aimdo_pluggable_free(older, MIB, 0, NULL);
    aimdo_pluggable_free(newer, MIB, 0, NULL);
    REQUIRE(described(device).held_bytes == 0);
}

static int count_attempt(void *count) {
    ++*(int *)count;
    return DRIVER_OK;
}

static bool read_no_pool(int ordinal, uint64_t *reserved, uint64_t *used) {
    (void)ordinal;
    *reserved = *used = 0;
    return false;
}

static void hooks_pass_on_what_is_not_ours(void) {
    int attempts = 0;
    uint64_t calls = described(device).hook_calls;
    allocation request = {UNOPENED, MIB, MIB, true, count_attempt, &attempts, .address = NULL};
    REQUIRE(pressure_allocate(&request) == DRIVER_OK);
    REQUIRE(pressure_allocate_pooled(request, NULL, read_no_pool) == DRIVER_OK);
    pressure_settle(UNOPENED);
    request.ordinal = 0;
    request.size = 2 * CAPACITY;
    REQUIRE(pressure_allocate_pooled(request, NULL, read_no_pool) == DRIVER_OK);
    REQUIRE(attempts == 3 && described(device).hook_calls == calls);
}

static void ledger_keeps_devices_and_addresses_apart(void) {
    REQUIRE(!ledger_would_overflow(device, UINT64_MAX / 2));
    REQUIRE(!aimdo_device_set_process_limit(device, CAPACITY));
    REQUIRE(!aimdo_device_set_process_limit(second, CAPACITY));
    for (uint64_t i = 1; i <= MANY_ALLOCATIONS; i++) ledger_add(i % 2 ? device : second, i, 1);
    ledger_add(device, 1, 1);
    for (uint64_t i = 1; i <= MANY_ALLOCATIONS / 2; i++) ledger_remove(i);
    REQUIRE(described(device).seen_bytes == MANY_ALLOCATIONS / 4);
    REQUIRE(!ledger_would_overflow(device, 2 * CAPACITY)); /* there is nothing to evict */
    REQUIRE(!aimdo_device_set_process_limit(device, UINT64_MAX));
    REQUIRE(described(device).seen_bytes == 0);
    REQUIRE(described(second).seen_bytes == MANY_ALLOCATIONS / 4);
    REQUIRE(!aimdo_device_set_process_limit(second, UINT64_MAX));
}

static int answer(void *stream, int code) {
    (void)stream;
    return code;
}

static void capture_counts_once_however_often_it_begins(void) {
    void *stream = (void *)DRIVER_PER_THREAD_STREAM;
    REQUIRE(captures_begin(answer, stream, DRIVER_CAPTURING) && !aimdo_capture_active());
    REQUIRE(!captures_begin(answer, stream, DRIVER_OK));
    REQUIRE(captures_begin(answer, stream, DRIVER_CAPTURING) && aimdo_capture_active());
    REQUIRE(aimdo_device_wait(device) == AIMDO_CAPTURING);
    captures_end(stream);
    captures_end(stream);
    REQUIRE(!aimdo_capture_active() && aimdo_device_wait(device) == AIMDO_OK);
}

static void planner_takes_only_its_own_allocations(void) {
    aimdo_planner *planner = NULL;
    if (aimdo_planner_create(device, NULL, &planner)) abort();
    REQUIRE(aimdo_planner_leave(planner) == AIMDO_MISUSE);
    REQUIRE(aimdo_planner_set_paused(planner, 1) == AIMDO_MISUSE);
    REQUIRE(aimdo_planner_enter(planner, 0) == AIMDO_OK);
    uint64_t address = 0;
    REQUIRE(!planner_allocate(NULL, MIB, NULL, &address));
    REQUIRE(!planner_allocate(second, MIB, NULL, &address));
    REQUIRE(!planner_allocate(device, MIB, NULL, NULL));
    REQUIRE(!planner_allocate(device, 0, NULL, &address));
    REQUIRE(!planner_allocate(device, 2 * CAPACITY, NULL, &address));
    REQUIRE(!address && planner_allocate(device, MIB, NULL, &address) == 1);
    REQUIRE(planner_free(address, NULL));
    int status = AIMDO_OK;
    for (uint64_t name = 1; name < 1000 && !status; name++)
        status = aimdo_planner_enter(planner, name);
    REQUIRE(status == AIMDO_MISUSE);
    REQUIRE(aimdo_planner_destroy(planner) == AIMDO_OK);
}

static void audit_notices_a_miscount(void) {
    aimdo_vbar *vbar = NULL;
    if (aimdo_vbar_create(device, PAGE_BYTES, PAGE_BYTES, &vbar)) abort();
    vbar->pages[0].pins++;
    REQUIRE(aimdo_device_audit(device) == AIMDO_MISUSE);
    vbar->pages[0].pins--;
    device->budget.held_bytes++;
    REQUIRE(aimdo_device_audit(device) == AIMDO_MISUSE);
    device->budget.held_bytes--;
    REQUIRE(aimdo_device_audit(device) == AIMDO_OK && aimdo_vbar_close(vbar) == AIMDO_OK);
    REQUIRE(aimdo_vbar_recover(vbar, 0) < 0 && aimdo_vbar_destroy(vbar) == AIMDO_OK);
}

int main(void) {
    aimdo_sim_set_capacity(CAPACITY);
    aimdo_sim_add_second_card(CAPACITY);
    if (aimdo_device_open(0, &device) || aimdo_device_open(1, &second) ||
        aimdo_device_set_budget(device, CAPACITY, 0))
        return 2;
    aimdo_hooks_trust(device);
    sizes_and_devices_out_of_range();
    driver_codes_keep_their_meaning();
    pluggable_allocator();
    hooks_pass_on_what_is_not_ours();
    ledger_keeps_devices_and_addresses_apart();
    capture_counts_once_however_often_it_begins();
    planner_takes_only_its_own_allocations();
    audit_notices_a_miscount();
    require_nothing_left();
    return failures != 0;
}
