/* Threads write to a writable VBAR, plan allocations and grow host memory, under a process limit,
 * while another saves pages for the hooks. */
#include "buffers.h"

enum { PAGES = 8, PLANNERS = 2, ROUNDS = 150 };

static aimdo_device *device;
static aimdo_vbar *vbar;
static unsigned char *base;
static os_mutex saving;
static unsigned char saved[PAGES];
static atomic_int saved_count;
static atomic_int planners_left = PLANNERS;
/* Handed from thread to thread, and freed by whoever finds it. */
static atomic_uint_fast64_t stray;

static void save_what_is_due(void) {
    uint8_t due[PAGES] = {0};
    os_lock(&saving);
    if (aimdo_pageout_begin(vbar, due) > 0) {
        for (int i = 0; i < PAGES; i++) {
            if (due[i]) saved[i] = base[i * PAGE_BYTES];
            saved_count += due[i];
        }
        REQUIRE(aimdo_pageout_end(vbar, due) == AIMDO_OK);
    }
    os_unlock(&saving);
}

static void serve(void *unused) {
    (void)unused;
    while (aimdo_pageout_serve(device)) save_what_is_due();
}

/* Each page holds a count, which must survive every eviction. */
static void count_in_pages(unsigned *seed) {
    unsigned char counts[PAGES] = {0};
    int64_t signatures[PAGES] = {0};
    while (planners_left) {
        unsigned i = next_random(seed, PAGES);
        int64_t signature = aimdo_vbar_fault(vbar, i * PAGE_BYTES, 1);
        REQUIRE(signature >= 0);
        if (signature <= 0) {
            save_what_is_due();
            REQUIRE(aimdo_vbar_prioritize(vbar) == AIMDO_OK);
            continue;
        }
        os_lock(&saving);
        if (signature != signatures[i]) base[i * PAGE_BYTES] = saved[i];
        os_unlock(&saving);
        signatures[i] = signature;
        REQUIRE(base[i * PAGE_BYTES]++ == counts[i]++);
        REQUIRE(aimdo_vbar_unpin_if_pinned(vbar, i * PAGE_BYTES, 1) == AIMDO_OK);
        os_sleep_ns(100000);
    }
}

static void hand_over(uint64_t address) {
    uint64_t found = atomic_exchange(&stray, address);
    if (found) REQUIRE(aimdo_sim_free_address(found, 1, NULL) == DRIVER_OK);
}

static void allocate_in_a_scope(aimdo_planner *planner, unsigned *seed) {
    uint64_t kept = 0;
    uint64_t passing = 0;
    REQUIRE(aimdo_planner_enter(planner, 1 + next_random(seed, 2)) == AIMDO_OK);
    REQUIRE(aimdo_sim_malloc(&kept, 1 + next_random(seed, 9999), 1, NULL) == DRIVER_OK);
    REQUIRE(aimdo_sim_malloc(&passing, (1 + next_random(seed, 12)) * MIB, 0, NULL) == DRIVER_OK);
    os_sleep_ns(500000);
    REQUIRE(aimdo_sim_free_address(passing, 0, NULL) == DRIVER_OK);
    hand_over(kept);
    REQUIRE(aimdo_planner_leave(planner) >= 0);
}

static void plan(void *seed) {
    aimdo_planner *planner = NULL;
    aimdo_host_buffer *buffer = NULL;
    if (aimdo_planner_create(device, NULL, &planner) || aimdo_host_buffer_create(32 * MIB, &buffer))
        abort();
    for (int round = 0; round < ROUNDS; round++) {
        REQUIRE(aimdo_planner_enter(planner, 0) == AIMDO_OK);
        allocate_in_a_scope(planner, seed);
        REQUIRE(aimdo_planner_leave(planner) >= 0);
        uint64_t size = 1 + (next_random(seed, 2000) * 4099ULL);
        REQUIRE(aimdo_host_buffer_grow(buffer, size, 6 * MIB) == AIMDO_OK);
        ((char *)aimdo_host_buffer_address(buffer))[size - 1] = 1;
        if (round % 10 == 0) REQUIRE(aimdo_host_buffer_shrink(buffer, size / 2) == AIMDO_OK);
    }
    aimdo_host_buffer_destroy(buffer);
    while (aimdo_planner_destroy(planner) == AIMDO_IN_USE) hand_over(0);
    planners_left--;
}

void stress_buffers(aimdo_device *opened, unsigned seed) {
    device = opened;
    aimdo_pageout_set_patience(device, 60000000000ULL);
    if (aimdo_device_set_budget(device, UINT64_MAX, 0) ||
        aimdo_device_set_process_limit(device, 40 * MIB) ||
        aimdo_vbar_create(device, PAGES * PAGE_BYTES, PAGE_BYTES, &vbar) ||
        aimdo_vbar_make_writable(vbar))
        abort();
    aimdo_vbar_info range;
    aimdo_vbar_describe(vbar, &range);
    base = (unsigned char *)range.address;
    unsigned seeds[PLANNERS];
    os_thread *threads[PLANNERS];
    os_thread *server = os_thread_start(serve, NULL);
    for (int i = 0; i < PLANNERS; i++) {
        seeds[i] = next_random(&seed, 30000);
        threads[i] = os_thread_start(plan, &seeds[i]);
    }
    count_in_pages(&seed);
    for (int i = 0; i < PLANNERS; i++) os_thread_join(threads[i]);
    aimdo_pageout_set_patience(device, 0);
    os_thread_join(server);

    REQUIRE(saved_count > 0);
    REQUIRE(aimdo_device_audit(device) == AIMDO_OK);
    REQUIRE(aimdo_vbar_destroy(vbar) == AIMDO_OK);
    aimdo_device_info info;
    aimdo_device_describe(device, &info);
    REQUIRE(info.seen_bytes == 0 && info.held_bytes == 0);
}
