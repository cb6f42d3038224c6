/* Lives a whole life cycle again and again, with its Nth call of one kind failing, for every N.
 * Each step must give the right result or a typed error, and must then work when tried again.
 *
 * Usage: sweep driver|host|file once|lasting LIFE SCRATCH_FILE
 * LIFE is mapped, plain, spilling, paging, deriving, writing or plain-writing. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/status.h"
#include "sabotage.h"
#include "transfer/transfer.h"

enum { WEIGHTS = 4, WEIGHT_BYTES = 70000, FILE_BYTES = WEIGHTS * WEIGHT_BYTES, QUIET_ROUNDS = 12 };
#define FOREVER UINT64_MAX

static sabotage_kind kind;
static bool lasting, plain;
static const char *path;
static int scratch;
static char bytes[FILE_BYTES];
static aimdo_device *device;

/* With a lasting fault, it comes back as soon as the second try is over. */
#define STEP(call)                                                                                 \
    do {                                                                                           \
        if (!was_refused(call, #call)) break;                                                      \
        require((call) >= 0, "a second try of " #call);                                            \
        if (lasting) sabotage(kind, 0, FOREVER);                                                   \
    } while (0)

static bool was_refused(int64_t result, const char *call) {
    static const aimdo_status TYPES[] = {AIMDO_DRIVER_FAILED, AIMDO_EXHAUSTED, AIMDO_FILE_FAILED};
    if (result >= 0) return false;
    require(result == TYPES[kind] && *aimdo_last_error(), call);
    require(lasting || kind != KIND_DRIVER, "one driver error is absorbed");
    sabotage(kind, 0, 0);
    return true;
}

static int64_t use(aimdo_weights *set, uint64_t index, int64_t (*acquire)(aimdo_weight *, void *)) {
    aimdo_weight *weight = aimdo_weights_at(set, index);
    int64_t address = acquire(weight, NULL);
    REQUIRE(address || acquire == aimdo_weight_acquire_if_room || lasting);
    if (address <= 0) return address;
    REQUIRE(memcmp((void *)address, bytes + (index * WEIGHT_BYTES), WEIGHT_BYTES) == 0);
    return aimdo_weight_release(weight, (uint64_t)address, NULL);
}

static void pass(aimdo_weights *set) {
    aimdo_weights_begin_pass(set, NULL);
    aimdo_transfer_begin_call(device);
    for (uint64_t i = 0; i < WEIGHTS; i++) {
        STEP(use(set, i, aimdo_weight_acquire));
        aimdo_weights_preload(set, UINT64_MAX);
    }
    aimdo_weights_end_pass(set, NULL);
    STEP(aimdo_weights_settle(set));
}

static void press(aimdo_vbar *vbar, aimdo_weights *set) {
    if (aimdo_sim_allocate(8 * MIB) == DRIVER_OK) aimdo_sim_free(8 * MIB);
    pass(set);
    STEP(aimdo_vbar_recover(vbar, 0));
    STEP(aimdo_vbar_recover(vbar, 0));
    STEP(use(set, 0, aimdo_weight_acquire_if_room));
    STEP(use(set, WEIGHTS - 1, aimdo_weight_acquire_at_home));
}

/* Leaves the set as it was, but for one more place, which is vacant. */
static void edit(aimdo_weights *set, const aimdo_weight_spec *specs) {
    aimdo_weight *first = aimdo_weights_at(set, 0);
    for (uint64_t at = 0; at < WEIGHT_BYTES; at += WEIGHT_BYTES / 3) {
        STEP(aimdo_weight_invalidate(first, at, at + 1));
        bytes[at] ^= 1;
    }
    STEP(use(set, 0, aimdo_weight_acquire));
    STEP(aimdo_weight_invalidate(first, 0, UINT64_MAX));
    for (uint64_t at = 0; at < WEIGHT_BYTES; at += WEIGHT_BYTES / 3) bytes[at] ^= 1;

    aimdo_weight *on_file = aimdo_weights_at(set, 1);
    aimdo_weight_spec in_memory = {(uintptr_t)(bytes + WEIGHT_BYTES), .size = WEIGHT_BYTES};
    STEP(aimdo_weight_change_source(on_file, &in_memory));
    STEP(use(set, 1, aimdo_weight_acquire));
    STEP(aimdo_weight_change_source(on_file, &specs[1]));
    STEP(aimdo_weight_invalidate(on_file, WEIGHT_BYTES / 2, WEIGHT_BYTES));
    STEP(use(set, 1, aimdo_weight_acquire));

    for (uint64_t i = 1; i < WEIGHTS; i++) STEP(aimdo_weight_drop(aimdo_weights_at(set, i)));
    STEP(aimdo_weights_trim(set));
    STEP(aimdo_weights_put(set, WEIGHTS, &specs[2]));
    STEP(aimdo_weight_drop(aimdo_weights_at(set, WEIGHTS)));
    for (uint64_t i = 1; i < WEIGHTS; i++) STEP(aimdo_weights_put(set, i, &specs[i]));
}

static void refuse_misuse(aimdo_weights *set, const aimdo_weight_spec *specs) {
    aimdo_weight *dropped = aimdo_weights_at(set, WEIGHTS);
    aimdo_weight_spec outside = {.size = 1, .offset = UINT64_MAX};
    REQUIRE(aimdo_weights_put(set, 0, specs) == AIMDO_MISUSE);
    REQUIRE(aimdo_weights_put(set, WEIGHTS + 2, specs) == AIMDO_MISUSE);
    REQUIRE(aimdo_weights_put(set, UINT64_MAX, specs) == AIMDO_MISUSE);
    REQUIRE(aimdo_weights_put(set, WEIGHTS, &outside) == AIMDO_MISUSE);
    REQUIRE(aimdo_weight_change_source(aimdo_weights_at(set, 0), &outside) == AIMDO_MISUSE);
    REQUIRE(aimdo_weight_change_source(dropped, specs) == AIMDO_CLOSED);
    REQUIRE(aimdo_weight_invalidate(dropped, 0, 1) == AIMDO_OK);
}

/* Whichever way a graph fails, the remedy is to capture it again. */
static int64_t as_failure(int64_t result) {
    static const aimdo_status TYPES[] = {AIMDO_DRIVER_FAILED, AIMDO_EXHAUSTED, AIMDO_FILE_FAILED};
    return result > 0 ? AIMDO_OK : TYPES[kind];
}

static int64_t capture_reads(aimdo_weights *set, char *seen) {
    int64_t result = AIMDO_OK;
    for (uint64_t i = 0; i < WEIGHTS && result == AIMDO_OK; i++) {
        aimdo_weight *weight = aimdo_weights_at(set, i);
        int64_t address = (i == 1 ? aimdo_weight_acquire_rows : aimdo_weight_acquire)(weight, NULL);
        if (address <= 0) return as_failure(address);
        aimdo_sim_download(seen + (i * WEIGHT_BYTES), (uint64_t)address, WEIGHT_BYTES, NULL);
        result = aimdo_weight_release(weight, (uint64_t)address, NULL);
    }
    return result;
}

static int64_t launch(aimdo_graph *graph, aimdo_sim_graph *captured, char *seen) {
    int status = aimdo_graph_begin_launch(graph, NULL);
    if (status != AIMDO_OK) return as_failure(status);
    memset(seen, 0, FILE_BYTES);
    aimdo_sim_launch_graph(captured, NULL);
    REQUIRE(memcmp(seen, bytes, FILE_BYTES) == 0);
    status = aimdo_graph_end_launch(graph, NULL);
    return status == AIMDO_OK ? status : as_failure(status);
}

static int64_t capture_and_launch(aimdo_weights *set, aimdo_graph **graph) {
    static char seen[FILE_BYTES];
    int64_t result = *graph ? aimdo_graph_destroy(*graph) : AIMDO_OK;
    if (result != AIMDO_OK) return result;
    *graph = NULL;
    result = aimdo_graph_create(device, graph);
    if (result == AIMDO_OK) result = aimdo_graph_begin_recording(*graph);
    if (result != AIMDO_OK) return result;
    aimdo_sim_set_capturing(1);
    aimdo_sim_begin_graph(NULL);
    REQUIRE(aimdo_graph_begin_recording(*graph) == AIMDO_IN_USE);
    result = capture_reads(set, seen);
    REQUIRE(aimdo_graph_begin_launch(*graph, NULL) < 0);
    aimdo_sim_graph *captured = aimdo_sim_end_graph();
    aimdo_sim_set_capturing(0);
    aimdo_graph_end_recording(*graph);
    REQUIRE(captured || result != AIMDO_OK);
    for (int turn = 0; turn < 2 && result == AIMDO_OK; turn++) {
        result = launch(*graph, captured, seen);
        if (result == AIMDO_OK) result = aimdo_weight_invalidate(aimdo_weights_at(set, 1), 0, 1);
    }
    if (captured) aimdo_sim_destroy_graph(captured);
    return result;
}

static void run_graph(aimdo_weights *set) {
    aimdo_graph *graph = NULL;
    STEP(capture_and_launch(set, &graph));
    STEP(use(set, 1, aimdo_weight_acquire_rows));
    STEP(aimdo_graph_close(graph));
    REQUIRE(aimdo_graph_begin_launch(graph, NULL) == AIMDO_OUTDATED);
    STEP(aimdo_graph_destroy(graph));
}

static void run_model(aimdo_file *file) {
    aimdo_weight_spec specs[WEIGHTS];
    uint64_t reversed[WEIGHTS + 1] = {0};
    for (uint64_t i = 0; i < WEIGHTS; i++) {
        uint64_t at = i * WEIGHT_BYTES;
        /* The last two share a page, and the second runs over into it. */
        uint64_t offset = i ? PAGE_BYTES - 1024 + ((i - 1) * 2 * WEIGHT_BYTES) : 0;
        specs[i] = (aimdo_weight_spec){i % 2 ? at : (uintptr_t)(bytes + at), WEIGHT_BYTES, offset,
                                       .file = i % 2 ? file : NULL};
        reversed[WEIGHTS - 1 - i] = offset;
    }
    aimdo_vbar *vbar = NULL;
    aimdo_weights *set = NULL;
    STEP(aimdo_vbar_create(device, 2 * PAGE_BYTES, PAGE_BYTES, &vbar));
    STEP(aimdo_weights_create(vbar, specs, WEIGHTS, &set));
    pass(set);
    run_graph(set);
    press(vbar, set);
    edit(set, specs);
    refuse_misuse(set, specs);
    if (!plain) STEP(aimdo_weights_move(set, reversed));
    STEP(aimdo_vbar_set_watermark(vbar, 0));
    pass(set);
    run_graph(set);
    STEP(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){PAGE_BYTES, PAGE_BYTES, 0, 0}));
    pass(set);
    STEP(aimdo_weights_close(set));
    REQUIRE(aimdo_weights_put(set, WEIGHTS, specs) == AIMDO_CLOSED && aimdo_weights_trim(set) == 1);
    STEP(aimdo_weights_destroy(set));
    STEP(aimdo_vbar_destroy(vbar));
}

static void map_for_kernels(void) {
    const uint64_t size = MIB / 64;
    aimdo_locked_block block;
    STEP(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0, PAGE_BYTES, 0, size}));
    aimdo_locked_block_create(device, 2 * size, 1, &block);
    REQUIRE(!block.address && !block.locked_bytes);
    aimdo_locked_block_create(device, size, 1, &block);
    if (block.address) memcpy(block.address, bytes, size);
    REQUIRE(!block.on_device || memcmp((void *)block.on_device, bytes, size) == 0);
    STEP(aimdo_transfer_order(device, NULL, NULL));
    STEP(aimdo_locked_block_unlock(device, &block));
    REQUIRE(!block.address || memcmp(block.address, bytes, size) == 0);
    STEP(aimdo_locked_block_free(device, &block));
}

static void copy_around(const aimdo_file *file) {
    aimdo_vbar *vbar = NULL;
    aimdo_host_buffer *buffer = NULL;
    aimdo_vbar_info info;
    aimdo_file_span source = {aimdo_file_handle(file), 0, WEIGHT_BYTES, 1};
    aimdo_file_span copy = {scratch, 0, WEIGHT_BYTES, 0};
    STEP(aimdo_vbar_create(device, PAGE_BYTES, PAGE_BYTES, &vbar));
    STEP(aimdo_vbar_hold(vbar, 0, PAGE_BYTES));
    aimdo_vbar_describe(vbar, &info);
    STEP(aimdo_host_buffer_create(WEIGHT_BYTES, &buffer));
    STEP(aimdo_host_buffer_grow(buffer, WEIGHT_BYTES, 0));
    void *host = aimdo_host_buffer_address(buffer);
    STEP(aimdo_copy_file_to_device(device, &source, info.address, NULL));
    STEP(aimdo_copy_device_to_file(device, &copy, info.address, NULL));
    STEP(aimdo_copy_file_to_host(&copy, host));
    STEP(aimdo_copy_host_to_device(device, host, WEIGHT_BYTES, info.address + MIB, NULL));
    REQUIRE(memcmp((void *)(info.address + MIB), bytes, WEIGHT_BYTES) == 0);
    STEP(aimdo_copy_pageable_to_device(device, bytes + 1, WEIGHT_BYTES, info.address, NULL));
    REQUIRE(memcmp((void *)info.address, bytes + 1, WEIGHT_BYTES) == 0);
    REQUIRE(ftruncate(scratch, 0) == 0);
    map_for_kernels();
    STEP(aimdo_host_buffer_shrink(buffer, 0));
    aimdo_host_buffer_destroy(buffer);
    STEP(aimdo_vbar_destroy(vbar));
}

static void plan_a_loop(void) {
    aimdo_planner *planner = NULL;
    uint64_t address = 0;
    STEP(aimdo_planner_create(device, NULL, &planner));
    STEP(aimdo_planner_enter(planner, 0));
    if (aimdo_sim_malloc(&address, 1000, 1, NULL) == DRIVER_OK)
        REQUIRE(aimdo_sim_free_address(address, 1, NULL) == DRIVER_OK);
    STEP(aimdo_planner_leave(planner));
    STEP(aimdo_planner_destroy(planner));
}

static void live(void) {
    aimdo_file *file = NULL;
    char header[8];
    STEP(aimdo_device_open(0, &device));
    aimdo_hooks_trust(device);
    STEP(aimdo_device_set_budget(device, UINT64_MAX, 0));
    STEP(aimdo_file_open(path, &file));
    STEP(aimdo_file_read(file, &(uint64_t){0}, 1, sizeof header, header));
    REQUIRE(memcmp(header, bytes, sizeof header) == 0);
    aimdo_transfer_plan plan = {PAGE_BYTES, PAGE_BYTES, MIB / 8, MIB};
    STEP(aimdo_transfer_set_plan(device, &plan));
    run_model(file);
    STEP(aimdo_transfer_set_plan(device, &plan));
    if (!plain) copy_around(file);
    STEP(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0}));
    plan_a_loop();
    aimdo_file_close(file);

    sabotage(kind, 0, 0);
    aimdo_transfer_info transfers;
    aimdo_transfer_describe(device, NULL, &transfers);
    REQUIRE(transfers.lease_count == 0 && transfers.pinned_host_bytes == 0);
    REQUIRE(aimdo_ram_own_bytes() == 0);
    REQUIRE(aimdo_device_audit(device) == AIMDO_OK);
    require_nothing_left();
}

/* The weight is its stored bytes twice over. */
static int64_t derive(aimdo_weight *weight, const char *expected, char *home) {
    int64_t stored = aimdo_weight_acquire_stored(weight, NULL);
    if (stored <= 0) return as_failure(stored);
    REQUIRE(memcmp((void *)stored, expected, WEIGHT_BYTES) == 0);
    for (uint64_t i = 0; home && i < 2; i++)
        memcpy(home + (i * WEIGHT_BYTES), (void *)stored, WEIGHT_BYTES);
    int status = aimdo_weight_release(weight, (uint64_t)stored, NULL);
    return home && status == AIMDO_OK ? aimdo_weight_mark_derived(weight, NULL) : status;
}

static int64_t use_derived(aimdo_weights *set, uint64_t index,
                           int64_t (*acquire)(aimdo_weight *, void *)) {
    aimdo_weight *weight = aimdo_weights_at(set, index);
    const char *expected = bytes + (index * WEIGHT_BYTES);
    int64_t home = acquire(weight, NULL);
    if (home <= 0) return home ? home : derive(weight, expected, NULL);
    int64_t result =
        aimdo_weight_needs_deriving(weight) ? derive(weight, expected, (char *)home) : AIMDO_OK;
    REQUIRE(result < 0 || !aimdo_weight_needs_deriving(weight));
    REQUIRE(result < 0 || memcmp((char *)home + WEIGHT_BYTES, expected, WEIGHT_BYTES) == 0);
    REQUIRE(aimdo_weight_release(weight, (uint64_t)home, NULL) == AIMDO_OK);
    return result;
}

/* The first has room at home, and the second has none. */
static void live_deriving(void) {
    aimdo_file *file = NULL;
    aimdo_vbar *vbar = NULL;
    aimdo_weights *set = NULL;
    aimdo_weight_spec specs[2];
    take_all_ram();
    STEP(aimdo_device_set_budget(device, UINT64_MAX, 0));
    STEP(aimdo_file_open(path, &file));
    for (uint64_t i = 0; i < 2; i++)
        specs[i] = (aimdo_weight_spec){i * WEIGHT_BYTES, WEIGHT_BYTES, i * PAGE_BYTES, .file = file,
                                       .derived_bytes = 2ULL * WEIGHT_BYTES};
    STEP(aimdo_transfer_set_plan(device,
                                 &(aimdo_transfer_plan){PAGE_BYTES, PAGE_BYTES, MIB / 8, MIB}));
    STEP(aimdo_vbar_create(device, 2 * PAGE_BYTES, PAGE_BYTES, &vbar));
    STEP(aimdo_vbar_set_watermark(vbar, PAGE_BYTES));
    STEP(aimdo_weights_create(vbar, specs, 2, &set));
    for (uint64_t i = 0; i < 8; i++) STEP(use_derived(set, i % 2, aimdo_weight_acquire));
    STEP(aimdo_weight_invalidate(aimdo_weights_at(set, 0), 0, 1));
    STEP(use_derived(set, 0, aimdo_weight_acquire_rows));
    STEP(use_derived(set, 1, aimdo_weight_acquire_rows));
    STEP(use_derived(set, 1, aimdo_weight_acquire_at_home));
    STEP(aimdo_weights_destroy(set));
    STEP(aimdo_vbar_destroy(vbar));
    STEP(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0}));
    aimdo_file_close(file);
    sabotage(kind, 0, 0);
    REQUIRE(aimdo_ram_own_bytes() == 0);
    require_nothing_left();
}

/* A write adds one to a weight's first and last bytes. One whose release failed is in doubt. */
static char writes[2];
static bool in_doubt[2];

static void require_written(uint64_t index, const char *found) {
    const char *first = bytes + (index * WEIGHT_BYTES);
    if (in_doubt[index] && found[0] != (char)(first[0] + writes[index])) writes[index]--;
    in_doubt[index] = false;
    REQUIRE(found[0] == (char)(first[0] + writes[index]));
    REQUIRE(found[WEIGHT_BYTES - 1] == (char)(first[WEIGHT_BYTES - 1] + writes[index]));
    REQUIRE(memcmp(found + 1, first + 1, WEIGHT_BYTES - 2) == 0);
}

static int64_t add_one(aimdo_weights *set, uint64_t index) {
    aimdo_weight *weight = aimdo_weights_at(set, index);
    int64_t address = aimdo_weight_acquire(weight, NULL);
    if (address <= 0) return as_failure(address);
    char *found = (char *)address;
    require_written(index, found);
    REQUIRE(aimdo_weight_will_write(weight, (uint64_t)address, NULL) == AIMDO_OK);
    found[0]++;
    found[WEIGHT_BYTES - 1]++;
    writes[index]++;
    int status = aimdo_weight_release(weight, (uint64_t)address, NULL);
    in_doubt[index] = status != AIMDO_OK;
    if (in_doubt[index]) aimdo_sim_wait_for_stream(device->transfer->downloads);
    return status;
}

/* The first is resident as it gets its blank source, and the second comes from its file. */
static void live_writing(void) {
    aimdo_file *file = NULL;
    aimdo_vbar *vbar = NULL;
    aimdo_weights *set = NULL;
    aimdo_host_buffer *hosts[2];
    aimdo_weight_spec specs[2];
    STEP(aimdo_device_set_budget(device, UINT64_MAX, 0));
    STEP(aimdo_file_open(path, &file));
    for (uint64_t i = 0; i < 2; i++)
        specs[i] = (aimdo_weight_spec){i * WEIGHT_BYTES, WEIGHT_BYTES,
                                       PAGE_BYTES - 1024 + (i * MIB), .file = file};
    STEP(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){PAGE_BYTES, PAGE_BYTES, 0, MIB}));
    STEP(aimdo_vbar_create(device, 2 * PAGE_BYTES, PAGE_BYTES, &vbar));
    STEP(aimdo_weights_create(vbar, specs, 2, &set));
    STEP(use(set, 0, aimdo_weight_acquire));
    for (uint64_t i = 0; i < 2; i++) {
        STEP(aimdo_host_buffer_create(WEIGHT_BYTES, &hosts[i]));
        STEP(aimdo_host_buffer_commit(hosts[i]));
        aimdo_weight_spec blank = {(uintptr_t)aimdo_host_buffer_address(hosts[i]), WEIGHT_BYTES,
                                   .writable = 1};
        STEP(aimdo_weight_change_to_blank(aimdo_weights_at(set, i), &blank));
        writes[i] = 0;
        STEP(add_one(set, i));
    }
    STEP(aimdo_weight_invalidate(aimdo_weights_at(set, 0), 0, 1));
    STEP(aimdo_vbar_set_watermark(vbar, 0));
    /* Several rounds, since a busy machine skips the calls that depend on timing. */
    for (uint64_t i = 0; i < 12; i++) STEP(add_one(set, i % 4 / 3));
    STEP(aimdo_vbar_prioritize(vbar));
    STEP(add_one(set, 0));
    if (!plain) STEP(aimdo_weights_move(set, (uint64_t[]){0, PAGE_BYTES}));
    for (uint64_t i = 0; i < 2; i++) STEP(add_one(set, i));
    STEP(aimdo_weight_drop(aimdo_weights_at(set, 0)));
    STEP(aimdo_weights_close(set));
    for (uint64_t i = 0; i < 2; i++) {
        require_written(i, aimdo_host_buffer_address(hosts[i]));
        aimdo_host_buffer_destroy(hosts[i]);
    }
    STEP(aimdo_weights_destroy(set));
    STEP(aimdo_vbar_destroy(vbar));
    STEP(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0}));
    aimdo_file_close(file);
    sabotage(kind, 0, 0);
    REQUIRE(aimdo_ram_own_bytes() == 0 && aimdo_device_audit(device) == AIMDO_OK);
    require_nothing_left();
}

static aimdo_spill_info spilled(void) {
    aimdo_spill_info info;
    aimdo_spill_describe(device, &info);
    return info;
}

/* The card is full. To torch, every failure is a lack of memory. */
static int overflow(uint64_t *address, uint64_t size) {
    aimdo_spill_info before = spilled();
    int code = aimdo_sim_malloc(address, size, 0, NULL);
    aimdo_spill_info after = spilled();
    REQUIRE(after.lent_bytes == before.lent_bytes + (code ? 0 : size));
    if (code == DRIVER_OK) return AIMDO_OK;
    REQUIRE(code == DRIVER_OUT_OF_MEMORY && after.refusals > before.refusals);
    return fail(kind == KIND_HOST ? AIMDO_EXHAUSTED : AIMDO_DRIVER_FAILED, "it did not overflow");
}

typedef uint64_t data_pointer[AIMDO_DATA_POINTER_WORDS];

/* The first goes to RAM as the second leaves it: both, or neither. */
static int trade_places(data_pointer *storages, data_pointer *others) {
    aimdo_move moves[] = {{(uintptr_t)storages[0], (uintptr_t)others[0], WEIGHT_BYTES, 1},
                          {(uintptr_t)storages[1], (uintptr_t)others[1], WEIGHT_BYTES, 0}};
    data_pointer expected[2][2];
    memcpy(expected[0], others, sizeof *expected);
    memcpy(expected[1], storages, sizeof *expected);
    int status = aimdo_spill_move(device, moves, 2, &(aimdo_threads){0}, 0);
    REQUIRE(memcmp(storages, expected[status != AIMDO_OK], sizeof *expected) == 0);
    REQUIRE(memcmp(others, expected[status == AIMDO_OK], sizeof *expected) == 0);
    for (int i = 0; i < 2; i++) REQUIRE(!memcmp((void *)storages[i][0], bytes + i, WEIGHT_BYTES));
    return status;
}

static int64_t copy_and_await(uint64_t to, uint64_t from) {
    memset((void *)to, 0, WEIGHT_BYTES);
    int64_t result = aimdo_spill_copy(device, to, from, WEIGHT_BYTES, NULL);
    if (result >= 0) result = aimdo_spill_await_copy(device, (uint64_t)result, NULL);
    REQUIRE(result < 0 || memcmp((void *)to, bytes, WEIGHT_BYTES) == 0);
    return result;
}

static void live_spilling(void) {
    aimdo_vbar *vbar = NULL;
    aimdo_vbar_info vram;
    STEP(aimdo_device_set_budget(device, UINT64_MAX, 0));
    STEP(aimdo_vbar_create(device, PAGE_BYTES, PAGE_BYTES, &vbar));
    STEP(aimdo_vbar_hold(vbar, 0, PAGE_BYTES));
    aimdo_vbar_describe(vbar, &vram);
    REQUIRE(aimdo_sim_allocate_unseen(8 * MIB - PAGE_BYTES) == DRIVER_OK);
    aimdo_spill_set_limit(device, 2 * PAGE_BYTES);
    aimdo_thread_set_in_call(1);

    data_pointer storages[] = {{vram.address, 1, 2}, {0, 3, 4}};
    data_pointer others[] = {{0, 5, 6}, {vram.address + MIB, 7, 8}};
    STEP(overflow(storages[1], WEIGHT_BYTES));
    STEP(overflow(others[0], WEIGHT_BYTES));
    if (failures) return;
    for (int i = 0; i < 2; i++) memcpy((void *)storages[i][0], bytes + i, WEIGHT_BYTES);
    STEP(trade_places(storages, others));
    STEP(copy_and_await(vram.address, storages[0][0]));
    STEP(copy_and_await(others[1][0], vram.address));
    /* One block is used again, and then both make way for a larger one. */
    REQUIRE(aimdo_sim_free_address(others[1][0], 0, NULL) == DRIVER_OK);
    STEP(overflow(others[1], MIB));
    REQUIRE(memcmp((void *)storages[0][0], bytes, WEIGHT_BYTES) == 0);
    REQUIRE(aimdo_sim_free_address(others[1][0], 0, NULL) == DRIVER_OK);
    REQUIRE(aimdo_sim_free_address(storages[0][0], 0, NULL) == DRIVER_OK);
    STEP(overflow(others[1], PAGE_BYTES + 1));
    REQUIRE(aimdo_sim_free_address(others[1][0], 0, NULL) == DRIVER_OK);
    aimdo_spill_trim(device);
    STEP(aimdo_vbar_destroy(vbar));

    sabotage(kind, 0, 0);
    aimdo_spill_watch_thread(0);
    aimdo_spill_trim(device);
    aimdo_sim_free(8 * MIB - PAGE_BYTES);
    REQUIRE(spilled().lent_bytes == 0 && spilled().locked_bytes == 0);
    require_nothing_left();
}

/* If pages fail, the driver or RAM serves. The driver's addresses here are good only for freeing.
 */
static int take_pages(uint64_t *address, uint64_t page_count) {
    uint64_t size = page_count * PAGE_BYTES;
    if (aimdo_sim_malloc(address, size, 0, NULL) != DRIVER_OK)
        return fail(kind == KIND_HOST ? AIMDO_EXHAUSTED : AIMDO_DRIVER_FAILED, "it was refused");
    for (uint64_t at = 0; at < size && !sim_size_of_token(*address); at += PAGE_BYTES)
        *(uint64_t *)(*address + at) = *address + at;
    return AIMDO_OK;
}

static void free_pages(uint64_t address, uint64_t page_count) {
    for (uint64_t at = 0; at < page_count * PAGE_BYTES && !sim_size_of_token(address);
         at += PAGE_BYTES)
        REQUIRE(*(uint64_t *)(address + at) == address + at);
    REQUIRE(aimdo_sim_free_address(address, 0, NULL) == DRIVER_OK);
}

/* The card has nine pages, so the third tensor takes the first one's to other addresses. */
static void live_paging(void) {
    uint64_t tensors[3] = {0};
    STEP(aimdo_device_set_budget(device, UINT64_MAX, 0));
    aimdo_spill_set_limit(device, UINT64_MAX);
    aimdo_thread_set_in_call(1);
    aimdo_spill_use_pages(PAGE_BYTES);
    for (int i = 0; i < 2; i++) STEP(take_pages(&tensors[i], 4));
    free_pages(tensors[0], 4);
    STEP(take_pages(&tensors[2], 5));
    free_pages(tensors[2], 5);
    aimdo_spill_use_pages(0);
    free_pages(tensors[1], 4);

    sabotage(kind, 0, 0);
    aimdo_spill_release_pages(device);
    aimdo_spill_trim(device);
    require_nothing_left();
}

/* A device opens once in a process. Returns whether the failure was reached. */
static bool open_in_a_child(uint64_t skipped) {
    enum { UNREACHED = 2 };
    pid_t child = fork();
    if (child == 0) {
        sabotage(kind, skipped, lasting ? FOREVER : 1);
        STEP(aimdo_device_open(0, &device));
        aimdo_device_traits traits;
        aimdo_device_identify(device, &traits);
        REQUIRE(lasting || traits.virtual_memory == !plain);
        if (!lasting) require_nothing_left(); /* or the driver has kept the page that was tried */
        /* NOLINTNEXTLINE(concurrency-mt-unsafe): exit handlers write the coverage counts */
        exit(failures ? 1 : sabotaged_so_far() ? 0 : UNREACHED);
    }
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) != 1);
    return status == 0;
}

int main(int count, char **arguments) {
    if (count != 5) return 2;
    kind = *arguments[1] == 'd' ? KIND_DRIVER : *arguments[1] == 'h' ? KIND_HOST : KIND_FILE;
    lasting = strcmp(arguments[2], "lasting") == 0;
    plain = strstr(arguments[3], "plain") != NULL;
    path = arguments[4];
    for (int i = 0; i < FILE_BYTES; i++) bytes[i] = (char)(i % 251);
    FILE *file = fopen(path, "wb");
    if (!file) return 2;
    bool written = fwrite(bytes, 1, FILE_BYTES, file) == FILE_BYTES;
    if (fclose(file) || !written) return 2;
    FILE *copies = tmpfile();
    if (!copies) return 2;
    scratch = fileno(copies);
    aimdo_sim_set_capacity(8 * MIB);
    if (plain) aimdo_forgo_virtual_memory();

    void (*life)(void) = live;
    if (strcmp(arguments[3], "spilling") == 0) life = live_spilling;
    if (strcmp(arguments[3], "paging") == 0) life = live_paging;
    if (strcmp(arguments[3], "deriving") == 0) life = live_deriving;
    if (strstr(arguments[3], "writing")) life = live_writing;
    if (life == live_paging) aimdo_sim_set_capacity(9 * PAGE_BYTES);
    for (uint64_t skipped = 0; life == live && open_in_a_child(skipped);) skipped++;
    REQUIRE(aimdo_device_open(0, &device) == AIMDO_OK);
    /* The number of calls varies with timing, so one round without a failure is not the end. */
    uint64_t skipped = 0;
    for (int quiet = 0; quiet < QUIET_ROUNDS && !failures; skipped++) {
        uint64_t before = sabotaged_so_far();
        sabotage(kind, skipped, lasting ? FOREVER : 1);
        life();
        quiet = sabotaged_so_far() == before ? quiet + 1 : 0;
        if (failures) (void)fprintf(stderr, "after %llu good calls\n", (unsigned long long)skipped);
    }
    (void)printf("%llu\n", (unsigned long long)(skipped - QUIET_ROUNDS));
    (void)fclose(copies);
    return failures != 0;
}
