/* The budget for RAM, and weights in files that RAM cannot hold.
 *
 * Usage: ram SCRATCH_FILE [mapped|plain|threads]. With that, it runs written.c instead. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "host/ram_budget.h"
#include "machine.h"
#include "written.h"

/* Nothing is aligned, a weight takes several pieces, and the last ends with its file. */
enum {
    WEIGHTS = 8,
    WEIGHT_BYTES = 250001,
    HEADER_BYTES = 77,
    MODEL_BYTES = WEIGHTS * WEIGHT_BYTES
};
enum { FILE_BYTES = HEADER_BYTES + (2 * MODEL_BYTES), STAGING_BYTES = MIB / 4 };
#define PLENTY (16 * MARGIN_BYTES)

typedef struct model {
    aimdo_vbar *vbar;
    aimdo_weights *set;
    const char *expected;
} model;

static const char *path;
static char bytes[FILE_BYTES];
static aimdo_device *device;
static aimdo_file *file;

static void plan(uint64_t staging_bytes, uint64_t pinned_limit_bytes) {
    aimdo_transfer_plan wanted = {PAGE_BYTES, PAGE_BYTES, staging_bytes, pinned_limit_bytes};
    REQUIRE(aimdo_transfer_set_plan(device, &wanted) == AIMDO_OK);
}

static void leave_cache_for(uint64_t weights) {
    machine_set_available((MARGIN_BYTES / 2) + (weights * WEIGHT_BYTES) + (WEIGHT_BYTES / 2));
}

/* Each weight has a page, and the first `resident` stay. */
static model place(aimdo_file *source, uint64_t offset, const char *expected, uint64_t resident) {
    model self = {.expected = expected};
    aimdo_weight_spec specs[WEIGHTS];
    for (uint64_t i = 0; i < WEIGHTS; i++)
        specs[i] = (aimdo_weight_spec){offset + (i * WEIGHT_BYTES), WEIGHT_BYTES, i * PAGE_BYTES,
                                       .file = source};
    REQUIRE(aimdo_vbar_create(device, WEIGHTS * PAGE_BYTES, PAGE_BYTES, &self.vbar) == AIMDO_OK);
    REQUIRE(aimdo_vbar_set_watermark(self.vbar, resident * PAGE_BYTES) == AIMDO_OK);
    REQUIRE(aimdo_weights_create(self.vbar, specs, WEIGHTS, &self.set) == AIMDO_OK);
    return self;
}

static model place_half(uint64_t half, uint64_t resident) {
    uint64_t offset = HEADER_BYTES + (half * MODEL_BYTES);
    return place(file, offset, bytes + offset, resident);
}

static void unplace(model self) {
    REQUIRE(aimdo_weights_destroy(self.set) == AIMDO_OK &&
            aimdo_vbar_destroy(self.vbar) == AIMDO_OK);
}

static int use(model self, uint64_t index) {
    aimdo_weight *weight = aimdo_weights_at(self.set, index);
    int64_t address = aimdo_weight_acquire(weight, NULL);
    if (address <= 0) return address ? (int)address : AIMDO_EXHAUSTED;
    REQUIRE(memcmp((void *)address, self.expected + (index * WEIGHT_BYTES), WEIGHT_BYTES) == 0);
    return aimdo_weight_release(weight, (uint64_t)address, NULL);
}

/* Returns how many of the weights in its half of the file were read directly. */
static uint64_t pass(model self) {
    for (uint64_t i = 0; i <= FILE_BYTES / OS_DIRECT_ALIGNMENT; i++)
        machine.read_directly[i] = false;
    for (uint64_t i = 0; i < WEIGHTS; i++) REQUIRE(use(self, i) == AIMDO_OK);
    REQUIRE(aimdo_transfer_drain(device) == AIMDO_OK && aimdo_transfer_rest(device) == AIMDO_OK);
    uint64_t count = 0;
    uint64_t middle = HEADER_BYTES + (self.expected == bytes + HEADER_BYTES ? 0 : MODEL_BYTES) +
                      (WEIGHT_BYTES / 2);
    for (uint64_t i = 0; i < WEIGHTS; i++)
        count += machine.read_directly[(middle + (i * WEIGHT_BYTES)) / OS_DIRECT_ALIGNMENT];
    return count;
}

static void plenty_is_cached_and_locked_until_ram_turns_short(void) {
    model self = place_half(0, 2);
    REQUIRE(pass(self) + pass(self) == 0 && aimdo_device_take_notices(device) == 0);
    REQUIRE(aimdo_ram_own_bytes() > STAGING_BYTES + (6 * WEIGHT_BYTES) &&
            !aimdo_ram_excess_bytes());
    leave_cache_for(4);
    REQUIRE(aimdo_ram_unlock_weights(device, aimdo_ram_excess_bytes()) == AIMDO_OK);
    REQUIRE(aimdo_ram_own_bytes() == STAGING_BYTES && aimdo_ram_room_for_copies() < 0);
    REQUIRE(pass(self) == 2 && pass(self) == 2 && machine.dropped_bytes == 4ULL * WEIGHT_BYTES);
    REQUIRE(aimdo_device_take_notices(device) & AIMDO_NOTICE_STREAMS_FROM_DISK);
    machine_set_available(PLENTY);
    REQUIRE(pass(self) + pass(self) == 0 && aimdo_ram_own_bytes() > 6ULL * WEIGHT_BYTES);
    unplace(self);
}

static void share_goes_to_what_streams(void) {
    leave_cache_for(4);
    model self = place_half(0, 3);
    REQUIRE(pass(self) == 4);
    REQUIRE(pass(self) == 1);
    plan(0, 0); /* with no workers */
    REQUIRE(pass(self) == 1);
    machine.caches_all = true;
    REQUIRE(pass(self) == 0);
    unplace(self);
}

static void locking_reads_no_further_while_ram_is_short(void) {
    leave_cache_for(4);
    machine.uncacheable_bytes = PLENTY - machine.available_bytes;
    machine_set_available(PLENTY);
    model self = place_half(0, 0);
    REQUIRE(pass(self) + pass(self) == 2ULL * (WEIGHTS - 4) && machine.exact_mappings == 4);
    machine.uncacheable_bytes = 0;
    machine_set_available(PLENTY);
    REQUIRE(pass(self) + pass(self) == 0 && machine.exact_mappings == 4);
    REQUIRE(aimdo_ram_own_bytes() > STAGING_BYTES + ((uint64_t)WEIGHTS * WEIGHT_BYTES));
    unplace(self);
}

static void models_in_turn_read_only_what_cannot_fit(void) {
    leave_cache_for(11);
    for (int turn = 0; turn < 3; turn++) {
        uint64_t direct = 0;
        for (uint64_t half = 0; half < 2; half++) {
            model self = place_half(half, 6);
            direct += pass(self);
            REQUIRE(pass(self) == 0);
            unplace(self);
        }
        REQUIRE(direct == (2 * WEIGHTS) - 11);
    }
    /* All that was dropped is what went home past the cache. */
    REQUIRE(machine.dropped_bytes == 3ULL * 5 * WEIGHT_BYTES);
    leave_cache_for(WEIGHTS);
    model self = place_half(1, 0);
    REQUIRE(pass(self) == 0);
    unplace(self);
}

static void only_a_model_that_outranks_another_takes_its_share(void) {
    leave_cache_for(10);
    model lower = place_half(0, 0);
    REQUIRE(pass(lower) == 0);
    model upper = place_half(1, 0);
    for (int turn = 0; turn < 2; turn++) {
        leave_cache_for(10);
        REQUIRE(pass(upper) == 0 && pass(lower) == 6);
    }
    unplace(lower);
    unplace(upper);
}

static void graph_keeps_what_it_reads(void) {
    static char seen[WEIGHT_BYTES];
    model self = place_half(0, 0);
    aimdo_weight *weight = aimdo_weights_at(self.set, WEIGHTS - 1);
    REQUIRE(pass(self) + pass(self) == 0);
    aimdo_graph *graph = NULL;
    REQUIRE(aimdo_graph_create(device, &graph) == AIMDO_OK &&
            aimdo_graph_begin_recording(graph) == AIMDO_OK);
    aimdo_sim_set_capturing(1);
    aimdo_sim_begin_graph(NULL);
    leave_cache_for(0);
    uint64_t own_bytes = aimdo_ram_own_bytes();
    REQUIRE(aimdo_ram_unlock_weights(device, UINT64_MAX) == AIMDO_OK &&
            aimdo_ram_own_bytes() == own_bytes);
    uint64_t address = (uint64_t)aimdo_weight_acquire(weight, NULL);
    aimdo_sim_download(seen, address, WEIGHT_BYTES, NULL);
    REQUIRE(aimdo_weight_release(weight, address, NULL) == AIMDO_OK);
    aimdo_sim_graph *captured = aimdo_sim_end_graph();
    aimdo_sim_set_capturing(0);
    aimdo_graph_end_recording(graph);

    REQUIRE(aimdo_ram_unlock_weights(device, UINT64_MAX) == AIMDO_OK && pass(self) == WEIGHTS - 1);
    REQUIRE(aimdo_graph_begin_launch(graph, NULL) == AIMDO_OK);
    aimdo_sim_launch_graph(captured, NULL);
    REQUIRE(aimdo_graph_end_launch(graph, NULL) == AIMDO_OK);
    REQUIRE(memcmp(seen, self.expected + MODEL_BYTES - WEIGHT_BYTES, WEIGHT_BYTES) == 0);
    aimdo_sim_destroy_graph(captured);
    REQUIRE(aimdo_graph_destroy(graph) == AIMDO_OK);
    unplace(self);
}

static void copies_that_have_no_place_go_once_they_are_unread(void) {
    aimdo_sim_fail("lock_read_only", 0, UINT64_MAX, DRIVER_NOT_SUPPORTED);
    model self = place_half(0, 0);
    REQUIRE(pass(self) + pass(self) == 0 && aimdo_ram_own_bytes() > MODEL_BYTES);
    aimdo_weight *leased = aimdo_weights_at(self.set, 0);
    int64_t address = aimdo_weight_acquire_rows(leased, NULL);
    model upper = place_half(1, 0);
    leave_cache_for(0); /* beyond what the copies hold */
    REQUIRE(pass(upper) == 0 && memcmp((void *)address, self.expected, WEIGHT_BYTES) == 0);
    REQUIRE(aimdo_ram_own_bytes() < STAGING_BYTES + (2ULL * WEIGHT_BYTES));
    REQUIRE(aimdo_weight_release(leased, (uint64_t)address, NULL) == AIMDO_OK);
    unplace(upper);
    unplace(self);
    aimdo_sim_fail("", 0, 0, 0);
}

static void refused_direct_reads_leave_the_cache_as_it_was(void) {
    leave_cache_for(5);
    machine.refuses_direct_reads = true;
    model self = place_half(0, 0);
    REQUIRE(pass(self) == 0 && machine.dropped_bytes == 3ULL * WEIGHT_BYTES);
    REQUIRE(aimdo_device_take_notices(device) & AIMDO_NOTICE_NO_DIRECT_READS);
    unplace(self);
}

/* The runs are in the opposite order to the file's. */
static uint64_t pass_joined(uint64_t count) {
    enum { MOST = 40 };
    static char joined_bytes[MODEL_BYTES];
    aimdo_file *files[MOST];
    uint64_t offsets[MOST];
    uint64_t sizes[MOST];
    for (uint64_t i = 0, done = 0; i < count; done += sizes[i++]) {
        files[i] = file;
        sizes[i] = (MODEL_BYTES - done) / (count - i);
        offsets[i] = FILE_BYTES - done - sizes[i];
        memcpy(joined_bytes + done, bytes + offsets[i], sizes[i]);
    }
    aimdo_file *joined = NULL;
    REQUIRE(aimdo_file_join(files, offsets, sizes, count, &joined) == AIMDO_OK);
    model self = place(joined, 0, joined_bytes, 0);
    uint64_t direct = pass(self);
    char beyond[2];
    REQUIRE(aimdo_file_read(joined, &(uint64_t){MODEL_BYTES - 1}, 1, 2, beyond) ==
            AIMDO_FILE_FAILED);
    unplace(self);
    aimdo_file_close(joined);
    return direct;
}

static void joined_file_is_read_directly_unless_its_runs_are_short(void) {
    leave_cache_for(0);
    REQUIRE(pass_joined(3) == WEIGHTS && machine.dropped_bytes == 0);
    REQUIRE(pass_joined(40) == 0 && machine.dropped_bytes >= MODEL_BYTES);
}

static void overwrite(void) {
    static const char ZEROS[FILE_BYTES];
    int handle = open(path, O_WRONLY);
    REQUIRE(write(handle, ZEROS, FILE_BYTES) == FILE_BYTES && close(handle) == 0);
}

static void copy_aside_and_overwrite(void) {
    aimdo_file_copy_aside(file);
    overwrite();
}

static void writer_that_overtakes_a_direct_read_changes_nothing(void) {
    leave_cache_for(0);
    aimdo_file_guard(file, path);
    model self = place_half(0, 0);
    machine.during_direct_read = copy_aside_and_overwrite;
    pass(self);
    REQUIRE(!machine.during_direct_read && pass(self) == 0 &&
            !(aimdo_device_take_notices(device) & AIMDO_NOTICE_NO_DIRECT_READS));
    unplace(self);
}

static void shorten(void) { REQUIRE(truncate(path, HEADER_BYTES) == 0); }

static void unannounced(void (*writer)(void)) {
    leave_cache_for(0);
    model self = place_half(0, 0);
    REQUIRE(pass(self) == WEIGHTS);
    os_sleep_ns(20000000); /* for the clock that stamps files */
    machine.during_direct_read = writer;
    REQUIRE(use(self, 0) == AIMDO_FILE_FAILED);
    unplace(self);
}

static void unannounced_write_is_an_error(void) { unannounced(overwrite); }

static void file_that_shrinks_is_an_error(void) { unannounced(shorten); }

static void limit_bounds_locks_and_copies_but_not_the_cache(void) {
    const uint64_t limit = STAGING_BYTES + (3 * WEIGHT_BYTES);
    aimdo_ram_set_limit(limit);
    for (uint64_t copies = 0; copies < 2; copies++) {
        aimdo_sim_fail("lock_read_only", 0, copies * UINT64_MAX, DRIVER_NOT_SUPPORTED);
        model self = place_half(0, 0);
        REQUIRE(pass(self) + pass(self) == 0);
        REQUIRE(aimdo_ram_own_bytes() > limit - (2ULL * WEIGHT_BYTES) &&
                aimdo_ram_own_bytes() <= limit);
        plan(2ULL * STAGING_BYTES, PLENTY);
        REQUIRE(aimdo_ram_own_bytes() <= limit);
        plan(STAGING_BYTES, PLENTY);
        unplace(self);
    }
    aimdo_sim_fail("", 0, 0, 0);
    aimdo_locked_block block;
    aimdo_locked_block_create(device, MIB, 1, &block);
    REQUIRE(!block.address && aimdo_ram_room_for_program() > (int64_t)MIB);
    aimdo_locked_block_create(device, MIB, 0, &block);
    REQUIRE(block.address && aimdo_ram_own_bytes() == STAGING_BYTES);
    REQUIRE(aimdo_locked_block_free(device, &block) == AIMDO_OK);
}

static void give_back_when_asked(void *unused) {
    (void)unused;
    while (!aimdo_ram_excess_bytes()) os_sleep_ns(100000);
    aimdo_ram_set_callers_copies(0);
}

static void hurry(void *done) {
    while (!*(atomic_bool *)done) {
        os_sleep_ns(100000);
        machine_set_available(PLENTY);
    }
}

static bool spills(uint64_t size) {
    uint64_t address = 0;
    aimdo_spill_ask_for_ram(1);
    if (aimdo_sim_malloc(&address, size, 0, NULL) != DRIVER_OK) return false;
    return aimdo_sim_free_address(address, 0, NULL) == DRIVER_OK;
}

static void tensor_takes_the_room_of_copies(void) {
    aimdo_spill_set_limit(device, PLENTY);
    aimdo_ram_set_limit(STAGING_BYTES + PAGE_BYTES);
    aimdo_ram_set_callers_copies(MIB);
    REQUIRE(!spills(2 * PAGE_BYTES));
    atomic_bool done = false;
    os_thread *thread = os_thread_start(hurry, &done);
    REQUIRE(!spills(PAGE_BYTES) && !ram_await_room(PAGE_BYTES)); /* nobody gives them back */
    done = true;
    os_thread_join(thread);

    aimdo_ram_set_callers_copies(MIB + 1);
    thread = os_thread_start(give_back_when_asked, NULL);
    REQUIRE(spills(PAGE_BYTES));
    aimdo_ram_set_limit(0); /* which ends the thread, whatever has happened */
    os_thread_join(thread);
    aimdo_ram_set_limit(STAGING_BYTES + PAGE_BYTES);
    aimdo_spill_trim_idle(device, 900000000);
    REQUIRE(aimdo_ram_own_bytes() == STAGING_BYTES + PAGE_BYTES);
    machine_set_available(PLENTY);
    aimdo_spill_trim_idle(device, 900000000);
    REQUIRE(aimdo_ram_own_bytes() == STAGING_BYTES);

    model self = place_half(0, 0);
    REQUIRE(pass(self) + pass(self) == 0 && aimdo_ram_own_bytes() > MIB);
    REQUIRE(aimdo_spill_make_lockable(device, PAGE_BYTES) == AIMDO_OK && spills(PAGE_BYTES));
    aimdo_spill_trim(device);
    unplace(self);
}

static void run(void (*test)(void)) {
    FILE *written = fopen(path, "wb");
    REQUIRE(written && fwrite(bytes, 1, FILE_BYTES, written) == FILE_BYTES && !fclose(written));
    REQUIRE(aimdo_file_open(path, &file) == AIMDO_OK);
    machine.dropped_bytes = machine.caches_all = machine.refuses_direct_reads = 0;
    machine_set_available(PLENTY);
    aimdo_ram_set_limit(UINT64_MAX);
    aimdo_device_take_notices(device);
    plan(STAGING_BYTES, PLENTY);
    test();
    aimdo_file_close(file);
    REQUIRE(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0}) == AIMDO_OK);
    REQUIRE(aimdo_ram_own_bytes() == 0);
    require_nothing_left();
}

int main(int count, char **arguments) {
    if (count < 2) return 2;
    if (count > 2 && strcmp(arguments[2], "plain") == 0) aimdo_forgo_virtual_memory();
    path = arguments[1];
    unsigned seed = 1;
    for (int i = 0; i < FILE_BYTES; i++) bytes[i] = (char)next_random(&seed, 256);
    aimdo_sim_set_capacity(64 * MIB);
    REQUIRE(aimdo_device_open(0, &device) == AIMDO_OK);
    aimdo_hooks_trust(device);
    REQUIRE(aimdo_device_set_budget(device, UINT64_MAX, 0) == AIMDO_OK);
    if (count > 2) {
        write_weights(device, path, arguments[2]);
        return failures != 0;
    }
    run(plenty_is_cached_and_locked_until_ram_turns_short);
    run(share_goes_to_what_streams);
    run(locking_reads_no_further_while_ram_is_short);
    run(models_in_turn_read_only_what_cannot_fit);
    run(only_a_model_that_outranks_another_takes_its_share);
    run(graph_keeps_what_it_reads);
    run(copies_that_have_no_place_go_once_they_are_unread);
    run(refused_direct_reads_leave_the_cache_as_it_was);
    run(joined_file_is_read_directly_unless_its_runs_are_short);
    run(writer_that_overtakes_a_direct_read_changes_nothing);
    run(unannounced_write_is_an_error);
    run(file_that_shrinks_is_an_error);
    run(limit_bounds_locks_and_copies_but_not_the_cache);
    run(tensor_takes_the_room_of_copies);
    return failures != 0;
}
