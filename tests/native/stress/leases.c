/* Threads lease weights on delayed streams while others allocate, edit weights and change the
 * settings. Every read is checked. Usage: stress SEED [plain] */
#include <string.h>

#include "buffers.h"
#include "editor.h"

enum { WEIGHTS = 24, READERS = 3, ROUNDS = 400, SAMPLE_BYTES = 64 };

static aimdo_device *device;
static aimdo_vbar *vbar;
static aimdo_weights *set;
static aimdo_weight_spec specs[WEIGHTS];
static atomic_int readers_left = READERS;

static void read_weights(void *argument) {
    unsigned *seed = argument;
    void *stream = aimdo_sim_create_stream();
    aimdo_sim_delay_stream(stream, 200000);
    unsigned char samples[ROUNDS][SAMPLE_BYTES];
    const char *expected[ROUNDS] = {0};
    unsigned index = 0;
    unsigned served = 0;
    for (int round = 0; round < ROUNDS; round++) {
        index = next_random(seed, 10) ? (index + 1) % WEIGHTS : next_random(seed, WEIGHTS);
        aimdo_weight *weight = aimdo_weights_at(set, index);
        int64_t address = aimdo_weight_acquire(weight, stream);
        REQUIRE(address >= 0);
        if (address <= 0) continue;
        uint64_t at = (specs[index].size - SAMPLE_BYTES) * next_random(seed, 9) / 8;
        expected[round] = (const char *)specs[index].source + at;
        aimdo_sim_download(samples[round], (uint64_t)address + at, SAMPLE_BYTES, stream);
        REQUIRE(aimdo_weight_release(weight, (uint64_t)address, stream) == AIMDO_OK);
        served++;
    }
    aimdo_sim_wait_for_stream(stream);
    for (int round = 0; round < ROUNDS; round++)
        REQUIRE(!expected[round] || memcmp(samples[round], expected[round], SAMPLE_BYTES) == 0);
    REQUIRE(served > ROUNDS / 2);
    readers_left--;
}

static void allocate(void *argument) {
    while (readers_left) {
        uint64_t bytes = next_random(argument, 24) * MIB;
        if (aimdo_sim_allocate(bytes) != DRIVER_OK) continue;
        os_sleep_ns(3000000);
        aimdo_sim_free(bytes);
        os_sleep_ns(10000000);
    }
}

static void change_settings(unsigned *seed) {
    aimdo_transfer_plan plan = {(4 + (2 * next_random(seed, 3))) * MIB, 2 * MIB,
                                next_random(seed, 3) * MIB, next_random(seed, 32) * MIB};
    REQUIRE(aimdo_transfer_set_plan(device, &plan) == AIMDO_OK);
    uint64_t limit = (12 + next_random(seed, 30)) * MIB;
    REQUIRE(aimdo_device_set_budget(device, limit, MIB) == AIMDO_OK);
    for (int pass = 0; pass < 4; pass++) {
        os_sleep_ns(5000000);
        REQUIRE(aimdo_vbar_recover(vbar, 0) == AIMDO_OK);
        aimdo_weights_preload(set, UINT64_MAX);
        REQUIRE(aimdo_weights_settle(set) == AIMDO_OK);
        REQUIRE(aimdo_device_audit(device) == AIMDO_OK);
    }
}

static uint64_t make_weights(unsigned *seed, bool apart) {
    uint64_t end = EDITORS_BYTES;
    for (int i = 0; i < WEIGHTS; i++) {
        uint64_t size = (MIB / 4 * (1 + next_random(seed, 8))) + next_random(seed, 999);
        unsigned char *host = malloc(size);
        if (!host) abort();
        for (uint64_t at = 0; at < size; at++) host[at] = (unsigned char)(i + (at % 199));
        if (apart && (end % PAGE_BYTES) + size > PAGE_BYTES) end += PAGE_BYTES - (end % PAGE_BYTES);
        specs[i] = (aimdo_weight_spec){.source = (uintptr_t)host, .size = size, .offset = end};
        end += (size + 511) / 512 * 512;
    }
    return end;
}

int main(int count, char **arguments) {
    unsigned seed = count > 1 ? (unsigned)strtoul(arguments[1], NULL, 10) : 0;
    unsigned seeds[READERS + 1];
    os_thread *threads[READERS + 1];
    aimdo_sim_set_capacity(40 * MIB);
    bool plain = count > 2;
    if (plain) aimdo_forgo_virtual_memory();
    if (aimdo_device_open(0, &device) ||
        aimdo_vbar_create(device, make_weights(&seed, plain), 2 * MIB, &vbar) ||
        aimdo_weights_create(vbar, specs, WEIGHTS, &set))
        return 2;
    for (int i = 0; i <= READERS; i++) {
        seeds[i] = next_random(&seed, 30000);
        threads[i] = os_thread_start(i < READERS ? read_weights : allocate, &seeds[i]);
    }
    editor edits = {set, specs, WEIGHTS, next_random(&seed, 30000), &readers_left};
    os_thread *editing = os_thread_start(edit_weights, &edits);
    while (readers_left) change_settings(&seed);
    os_thread_join(editing);
    for (int i = 0; i <= READERS; i++) os_thread_join(threads[i]);

    REQUIRE(aimdo_weights_destroy(set) == AIMDO_OK);
    REQUIRE(aimdo_vbar_destroy(vbar) == AIMDO_OK);
    REQUIRE(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0}) == AIMDO_OK);
    aimdo_sim_set_capacity(64 * MIB);
    if (!plain) stress_buffers(device, seed);
    require_nothing_left();
    return failures != 0;
}
