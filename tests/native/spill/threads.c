/* Threads overflow, move and free, while others stream weights, take pages and trim. The limit
 * holds just one block for each, so none may be refused, and every read is checked. */
#include <string.h>

#include "spill.h"

enum { WORKERS = 3, THREADS = 5, ROUNDS = 60, TENSOR_BYTES = 4096, WEIGHT_BYTES = 65536 };
#define LIMIT (WORKERS * PAGE_BYTES)
#define NAP_NS 300000U

static atomic_int workers_left = WORKERS;
static os_mutex moving; /* stands for the GIL */

static void move_out_and_back(uint64_t address) {
    uint64_t storage[AIMDO_DATA_POINTER_WORDS] = {address};
    uint64_t other[AIMDO_DATA_POINTER_WORDS] = {vram};
    os_lock(&moving);
    for (uint64_t to_ram = 0; to_ram < 2; to_ram++) {
        aimdo_move move = {(uintptr_t)storage, (uintptr_t)other, TENSOR_BYTES, to_ram};
        REQUIRE(aimdo_spill_move(device, &move, 1, &(aimdo_threads){0}, 0) == AIMDO_OK);
        memset((void *)other[0], 0, TENSOR_BYTES);
    }
    os_unlock(&moving);
}

static void work(void *seed) {
    void *stream = aimdo_sim_create_stream();
    aimdo_sim_delay_stream(stream, NAP_NS);
    unsigned char written[ROUNDS] = {0};
    unsigned char seen[ROUNDS] = {0};
    aimdo_thread_set_in_call(1);
    for (int round = 0; round < ROUNDS; round++) {
        aimdo_spill_ask_for_ram(1);
        uint64_t address = allocate(TENSOR_BYTES);
        REQUIRE(is_in_ram(address) && spilled().locked_bytes <= LIMIT);
        if (!address) continue;
        written[round] = (unsigned char)(1 + next_random(seed, 255));
        memset((void *)address, written[round], TENSOR_BYTES);
        if (next_random(seed, 3) == 0) move_out_and_back(address);
        aimdo_sim_download(&seen[round], address + TENSOR_BYTES - 1, 1, stream);
        release(address);
        address = allocate((1 + next_random(seed, 2)) * MIB);
        REQUIRE(address);
        release(address);
    }
    aimdo_sim_wait_for_stream(stream);
    REQUIRE(memcmp(seen, written, ROUNDS) == 0);
    workers_left--;
}

static void use_pages(void *seed) {
    aimdo_thread_set_in_call(1);
    aimdo_spill_use_pages(PAGE_BYTES);
    while (workers_left) {
        aimdo_spill_watch_thread((int)next_random(seed, 4));
        uint64_t address = allocate(4 * PAGE_BYTES);
        bool is_memory = address && !sim_size_of_token(address);
        if (is_memory) *(uint64_t *)address = address;
        os_sleep_ns(10ULL * NAP_NS);
        REQUIRE(!is_memory || *(uint64_t *)address == address);
        release(address);
    }
}

static void trim(void *seed) {
    while (workers_left) {
        aimdo_spill_trim(device);
        aimdo_spill_release_pages(device);
        REQUIRE(aimdo_spill_room_bytes(device) <= (int64_t)CAPACITY);
        REQUIRE(aimdo_spill_make_lockable(device, next_random(seed, 2) * LIMIT) == AIMDO_OK);
        os_sleep_ns(10ULL * NAP_NS);
    }
}

static void stream_weights(aimdo_weights *set, const char *hosts) {
    for (uint64_t i = 0; workers_left; i = !i) {
        aimdo_weight *weight = aimdo_weights_at(set, i);
        int64_t address = aimdo_weight_acquire(weight, NULL);
        REQUIRE(address >= 0);
        if (address <= 0) continue;
        REQUIRE(memcmp((void *)address, hosts + (i * WEIGHT_BYTES), WEIGHT_BYTES) == 0);
        REQUIRE(aimdo_weight_release(weight, (uint64_t)address, NULL) == AIMDO_OK);
        os_sleep_ns(NAP_NS);
    }
}

void stress_spilling(unsigned seed) {
    static char hosts[2 * WEIGHT_BYTES];
    for (size_t i = 0; i < sizeof hosts; i++) hosts[i] = (char)(i % 251);
    aimdo_weight_spec specs[] = {{(uintptr_t)hosts, .size = WEIGHT_BYTES},
                                 {(uintptr_t)hosts + WEIGHT_BYTES, WEIGHT_BYTES, .offset = MIB}};
    aimdo_vbar *vbar = NULL;
    aimdo_weights *set = NULL;
    aimdo_transfer_plan plan = {PAGE_BYTES, PAGE_BYTES, 0, LIMIT + MIB};
    aimdo_sim_free(11 * MIB);
    if (aimdo_vbar_create(device, PAGE_BYTES, PAGE_BYTES, &vbar) ||
        aimdo_weights_create(vbar, specs, 2, &set) || aimdo_transfer_set_plan(device, &plan))
        abort();
    aimdo_spill_set_limit(device, LIMIT);

    unsigned seeds[THREADS];
    os_thread *threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        seeds[i] = next_random(&seed, 30000);
        threads[i] = os_thread_start(i < WORKERS    ? work
                                     : i == WORKERS ? trim
                                                    : use_pages,
                                     &seeds[i]);
    }
    stream_weights(set, hosts);
    for (int i = 0; i < THREADS; i++) os_thread_join(threads[i]);

    aimdo_spill_trim(device);
    aimdo_spill_release_pages(device);
    REQUIRE(spilled().lent_bytes == 0 && spilled().locked_bytes == 0);
    REQUIRE(!aimdo_weights_destroy(set) && !aimdo_vbar_destroy(vbar));
    REQUIRE(!aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0}));
    REQUIRE(aimdo_sim_allocate_unseen(11 * MIB) == DRIVER_OK);
}
