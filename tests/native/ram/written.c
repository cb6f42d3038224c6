/* Weights that kernels write to: case by case, and then while another thread evicts them. */
#include "written.h"

#include <stdio.h>
#include <string.h>

#include "machine.h"
#include "transfer/transfer.h"

enum { WEIGHTS = 3, SIZE = 10000, RING_BYTES = 3 * SIZE, PAGES = 3, ROUNDS = 100 };
#define PLENTY (60 * MIB)
#define DELAY_NS 10000000U
#define RACING_DELAY_NS 50000U

/* The first runs over into the page that holds the second. */
static const uint64_t OFFSETS[WEIGHTS] = {PAGE_BYTES - 1024, PAGE_BYTES + MIB, 2 * PAGE_BYTES};

static aimdo_device *device;
static const char *path;
static bool is_plain;
static void *slow_stream;
static aimdo_vbar *vbar;
static aimdo_weights *set;
static aimdo_host_buffer *buffers[2 * WEIGHTS]; /* each weight's first source, and a blank one */
static char *hosts[WEIGHTS];
static char values[WEIGHTS]; /* of all its bytes */

static aimdo_weight *at(int index) { return aimdo_weights_at(set, (uint64_t)index); }

static bool is_all(const char *found, char value) {
    return found[0] == value && memcmp(found, found + 1, SIZE - 1) == 0;
}

static bool host_is_right(int index) { return is_all(hosts[index], values[index]); }

static aimdo_weight_spec spec_of(int index) {
    return (aimdo_weight_spec){(uintptr_t)hosts[index], SIZE, OFFSETS[index], .writable = 1};
}

static int change_to_blank(int index) {
    aimdo_weight_spec spec = spec_of(index);
    char *blank = aimdo_host_buffer_address(buffers[WEIGHTS + index]);
    spec.source = (uintptr_t)blank;
    int status = aimdo_weight_change_to_blank(at(index), &spec);
    if (status == AIMDO_OK) hosts[index] = blank;
    return status;
}

static bool reads_right_by(int index, int64_t (*acquire)(aimdo_weight *, void *)) {
    int64_t address = acquire(at(index), NULL);
    if (address <= 0) return false;
    bool is_right = is_all((char *)address, values[index]);
    return aimdo_weight_release(at(index), (uint64_t)address, NULL) == AIMDO_OK && is_right;
}

static bool reads_right(int index) { return reads_right_by(index, aimdo_weight_acquire); }

static uint64_t lease_to_write(int index, void *stream) {
    int64_t address = aimdo_weight_acquire(at(index), stream);
    if (address <= 0) abort();
    REQUIRE(aimdo_weight_will_write(at(index), (uint64_t)address, stream) == AIMDO_OK);
    return (uint64_t)address;
}

static void run_kernel(int index, uint64_t address, void *stream) {
    char next[SIZE];
    memset(next, ++values[index], SIZE);
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    REQUIRE(driver.upload(address, next, SIZE, stream) == DRIVER_OK);
    driver.leave(&device->hardware, &scope);
}

static void finish_writing(int index, uint64_t address, void *stream) {
    run_kernel(index, address, stream);
    REQUIRE(aimdo_weight_release(at(index), address, stream) == AIMDO_OK);
}

static void write_on(int index, void *stream) {
    finish_writing(index, lease_to_write(index, stream), stream);
}

static int evict_all(void) { return aimdo_vbar_set_watermark(vbar, 0); }

static void make_room(void) { REQUIRE(aimdo_vbar_prioritize(vbar) == AIMDO_OK); }

static uint64_t resident_pages(void) {
    aimdo_vbar_info info;
    aimdo_vbar_describe(vbar, &info);
    return info.resident_bytes / PAGE_BYTES;
}

static void plan(uint64_t lockable_bytes) {
    aimdo_transfer_plan wanted = {RING_BYTES, PAGE_BYTES, MIB / 4, lockable_bytes};
    REQUIRE(aimdo_transfer_set_plan(device, &wanted) == AIMDO_OK);
}

/* A weight is locked as it is uploaded to the ring for the second time. */
static void stream_locked(int index) {
    REQUIRE(evict_all() == AIMDO_OK);
    write_on(index, NULL);
    REQUIRE(reads_right(index) && at(index)->locked.size == SIZE);
}

static void allow_prefetching(void) {
    for (int i = 0; i < WEIGHTS; i++) at(i)->on_demand = false;
}

static void fail_for_good(const char *call) {
    aimdo_sim_fail(call, 0, UINT64_MAX, DRIVER_UNKNOWN_ERROR);
}

static void stop_failing(void) { aimdo_sim_fail("", 0, 0, 0); }

/* ---- At home ---- */

static void write_stays_at_home_until_any_page_goes(void) {
    for (int i = 0; i < WEIGHTS; i++) write_on(i, NULL);
    write_on(0, slow_stream);
    REQUIRE(!host_is_right(0) && !host_is_right(1) && aimdo_weight_is_resident(at(0)));
    REQUIRE(aimdo_vbar_set_watermark(vbar, PAGE_BYTES) == AIMDO_OK);
    REQUIRE(!aimdo_weight_is_resident(at(0)));
    for (int i = 0; i < WEIGHTS; i++) REQUIRE(reads_right(i) && host_is_right(i));
}

static void only_what_goes_is_written_back(void) {
    for (int i = WEIGHTS; i--;) write_on(i, NULL);
    REQUIRE(aimdo_vbar_shed(vbar, 1) == AIMDO_OK && host_is_right(2) && !host_is_right(1));
    REQUIRE(aimdo_weight_bring_back(at(0)) == AIMDO_OK && host_is_right(0));
    /* Without virtual memory, it goes with a page of which it has no part. */
    REQUIRE(evict_all() == AIMDO_OK && host_is_right(1));
}

static void move_and_drop_and_close_write_back(void) {
    for (int i = 0; i < WEIGHTS; i++) write_on(i, NULL);
    uint64_t swapped[] = {OFFSETS[1], OFFSETS[0], OFFSETS[2]};
    REQUIRE(aimdo_weights_move(set, swapped) == (is_plain ? AIMDO_MISUSE : 1));
    for (int i = 0; i < WEIGHTS; i++) REQUIRE(reads_right(i));
    write_on(0, slow_stream);
    REQUIRE(aimdo_weight_drop(at(0)) == 1 && host_is_right(0));
    write_on(1, NULL);
    REQUIRE(aimdo_weights_bring_back(set) == AIMDO_OK && host_is_right(1));
    write_on(2, slow_stream);
    REQUIRE(aimdo_weights_close(set) == AIMDO_OK && host_is_right(2));
}

static void discarded_write_never_reaches_the_host(void) {
    write_on(0, NULL);
    write_on(1, NULL);
    aimdo_weight_discard(at(0));
    REQUIRE(evict_all() == AIMDO_OK && is_all(hosts[0], (char)(values[0] - 1)) && host_is_right(1));
    make_room();
    write_on(2, NULL);
    REQUIRE(aimdo_weights_destroy(set) == AIMDO_OK && is_all(hosts[2], (char)(values[2] - 1)));
    set = NULL;
}

static void lease_outlives_a_close(void) {
    uint64_t at_home = lease_to_write(0, slow_stream);
    REQUIRE(evict_all() == AIMDO_OK);
    uint64_t in_ring = lease_to_write(2, NULL);
    REQUIRE(aimdo_weight_drop(at(0)) == 0 && aimdo_weights_close(set) == AIMDO_OK);
    REQUIRE(aimdo_weight_will_write(at(0), at_home, NULL) == AIMDO_CLOSED);
    finish_writing(0, at_home, slow_stream);
    finish_writing(2, in_ring, NULL);
    REQUIRE(host_is_right(0) && host_is_right(2));
}

static void no_shortcut_forgets_a_write(void) {
    for (int i = 0; i < 4 * WEIGHTS; i++) REQUIRE(reads_right(0));
    uint64_t address = lease_to_write(0, NULL);
    run_kernel(0, address, NULL);
    REQUIRE(!aimdo_weight_unpin(at(0)));
    aimdo_transfer_abandon_operation(device);
    REQUIRE(reads_right_by(0, aimdo_weight_acquire_stored));
    write_on(0, NULL);
    REQUIRE(evict_all() == AIMDO_OK && reads_right_by(0, aimdo_weight_acquire_rows));
    write_on(0, NULL);
    REQUIRE(reads_right_by(0, aimdo_weight_acquire_rows));
}

static void misuse_is_refused(void) {
    aimdo_weight_spec read_only = spec_of(0);
    read_only.writable = 0;
    REQUIRE(aimdo_weight_will_write(at(0), 1, NULL) == AIMDO_MISUSE);
    uint64_t address = lease_to_write(0, NULL);
    REQUIRE(aimdo_weight_change_source(at(0), &read_only) == AIMDO_IN_USE);
    finish_writing(0, address, NULL);
    address = (uint64_t)aimdo_weight_acquire(at(0), NULL);
    REQUIRE(aimdo_weight_change_source(at(0), &read_only) == AIMDO_OK && host_is_right(0));
    REQUIRE(aimdo_weight_will_write(at(0), address, NULL) == AIMDO_MISUSE);
    REQUIRE(aimdo_weight_release(at(0), address, NULL) == AIMDO_OK);

    aimdo_weight_spec unfit[] = {read_only, spec_of(0), spec_of(0)};
    unfit[1].size--;
    unfit[2].derived_bytes = SIZE;
    for (int i = 0; i < 3; i++)
        REQUIRE(aimdo_weight_change_to_blank(at(0), &unfit[i]) == AIMDO_MISUSE);
    REQUIRE(aimdo_weight_drop(at(0)) == 1 && change_to_blank(0) == AIMDO_CLOSED);
    REQUIRE(aimdo_weights_put(set, 0, &unfit[2]) == 1 && change_to_blank(0) == AIMDO_MISUSE);
    address = (uint64_t)aimdo_weight_acquire(at(0), NULL);
    REQUIRE(aimdo_weight_will_write(at(0), address, NULL) == AIMDO_MISUSE);
    REQUIRE(aimdo_weight_release(at(0), address, NULL) == AIMDO_OK);
}

/* ---- In the ring ---- */

static void unlocked_write_is_back_at_the_release(void) {
    plan(0);
    REQUIRE(evict_all() == AIMDO_OK);
    for (int i = 0; i < 2; i++) {
        write_on(0, slow_stream);
        REQUIRE(host_is_right(0) && reads_right(0));
    }
}

static void locked_write_is_awaited_by_whatever_comes_next(void) {
    stream_locked(0);
    aimdo_sim_delay_stream(slow_stream, 5ULL * DELAY_NS);
    write_on(0, slow_stream);
    REQUIRE(reads_right(0));
    aimdo_sim_delay_stream(slow_stream, DELAY_NS);

    aimdo_sim_delay_stream(device->transfer->downloads, DELAY_NS);
    write_on(0, NULL);
    for (int i = 0; i < 4; i++) write_on(1 + (i % 2), NULL); /* they go round the ring */
    REQUIRE(reads_right(0));
    aimdo_sim_delay_stream(device->transfer->downloads, 0);

    write_on(0, slow_stream);
    fail_for_good("wait_for_event");
    REQUIRE(aimdo_weight_acquire(at(0), NULL) == AIMDO_DRIVER_FAILED);
    stop_failing();
    plan(0);
    REQUIRE(host_is_right(0) && !at(0)->locked.size);
}

static void prefetch_does_not_overtake_a_download(void) {
    /* In a small ring, the upload would wait for the download's slot in any case. */
    aimdo_transfer_plan roomy = {PAGE_BYTES, PAGE_BYTES, MIB / 4, PLENTY};
    REQUIRE(aimdo_transfer_set_plan(device, &roomy) == AIMDO_OK);
    for (int i = 0; i < WEIGHTS; i++) stream_locked(i);
    allow_prefetching();
    for (int i = 0; i < 4 * WEIGHTS; i++) REQUIRE(reads_right(i % WEIGHTS));
    write_on(0, slow_stream);
    /* Which makes the prefetcher start again. */
    REQUIRE(aimdo_weight_invalidate(at(2), 0, SIZE) == AIMDO_OK);
    for (int i = 1; i <= WEIGHTS; i++) REQUIRE(reads_right(i % WEIGHTS));
}

static void download_needs_no_stream_or_event(void) {
    const char *calls[] = {"create_stream", "create_event", "record_event", "download"};
    stream_locked(0);
    for (int i = 0; i < 4; i++) {
        uint64_t address = lease_to_write(0, slow_stream);
        aimdo_sim_fail(calls[i], i == 2, 1, DRIVER_UNKNOWN_ERROR);
        finish_writing(0, address, slow_stream);
        stop_failing();
        REQUIRE(reads_right(0));
    }
}

static void write_in_the_ring_outdates_a_home_found_meanwhile(void) {
    REQUIRE(evict_all() == AIMDO_OK);
    uint64_t in_ring = lease_to_write(0, NULL);
    make_room();
    for (int i = 0; i < 4 * WEIGHTS; i++) REQUIRE(reads_right(0));
    REQUIRE(change_to_blank(0) == AIMDO_OK);
    uint64_t home = (uint64_t)aimdo_weight_acquire(at(0), NULL);
    uint64_t ticket = (uint64_t)aimdo_weight_ticket(at(0), home);
    REQUIRE(aimdo_weight_release(at(0), home, NULL) == AIMDO_OK);
    finish_writing(0, in_ring, NULL);
    REQUIRE(((uint64_t *)aimdo_hazard_words())[AIMDO_HAZARD_EPOCH] != ticket);
    REQUIRE(evict_all() == AIMDO_OK && reads_right(0));
}

/* ---- Blank sources ---- */

static void blank_source_is_filled_only_if_there_is_no_home(void) {
    REQUIRE(reads_right(0) && aimdo_weight_needs_no_ram(at(0)));
    REQUIRE(!aimdo_weight_needs_no_ram(at(1)) && !aimdo_weight_needs_no_ram(at(2)));
    machine_set_available(0);
    REQUIRE(change_to_blank(0) == AIMDO_OK && is_all(hosts[0], 0) && reads_right(0));
    REQUIRE(!aimdo_weight_needs_no_ram(at(0)));
    for (int i = 1; i < WEIGHTS; i++) REQUIRE(change_to_blank(i) == AIMDO_EXHAUSTED);
    machine_set_available(PLENTY);
    for (int i = 1; i < WEIGHTS; i++) REQUIRE(change_to_blank(i) == AIMDO_OK && host_is_right(i));
    REQUIRE(evict_all() == AIMDO_OK && host_is_right(0));
}

static void write_file(char value, size_t size) {
    char contents[SIZE];
    memset(contents, value, SIZE);
    FILE *file = fopen(path, "wb");
    REQUIRE(file && fwrite(contents, 1, size, file) == size && !fclose(file));
}

static void blank_source_is_filled_from_a_file_that_has_not_changed(void) {
    aimdo_file *file = NULL;
    write_file(values[0], SIZE);
    REQUIRE(aimdo_file_open(path, &file) == AIMDO_OK);
    aimdo_weight_spec on_file = {0, SIZE, .file = file, .writable = 1};
    REQUIRE(aimdo_weight_change_to_blank(at(0), &on_file) == AIMDO_MISUSE);
    for (int i = 0; i < 2; i++) REQUIRE(aimdo_weight_change_source(at(i), &on_file) == AIMDO_OK);
    REQUIRE(change_to_blank(0) == AIMDO_OK && host_is_right(0));
    write_file(0, SIZE / 2);
    REQUIRE(change_to_blank(1) < 0 && reads_right(0));
    REQUIRE(aimdo_weights_close(set) == AIMDO_OK);
    aimdo_file_close(file);
}

/* ---- When it cannot be written back ---- */

/* The last weight is dirty, and nothing may lose it or make it shield the others. */
static void require_that_it_stays(int refusal) {
    REQUIRE(aimdo_weight_bring_back(at(2)) == refusal && aimdo_weight_drop(at(2)) == refusal);
    REQUIRE(aimdo_weight_invalidate(at(2), 0, SIZE) == refusal);
    REQUIRE(aimdo_weights_close(set) == refusal && change_to_blank(2) == refusal);
    REQUIRE(aimdo_vbar_shed(vbar, 2 * PAGE_BYTES) == refusal && resident_pages() == 1);
}

static void without_ram_it_stays_and_says_why(void) {
    REQUIRE(reads_right(0) && reads_right(2) && change_to_blank(2) == AIMDO_OK);
    machine_set_available(0);
    REQUIRE(aimdo_vbar_set_watermark(vbar, 2 * PAGE_BYTES) == AIMDO_EXHAUSTED);
    REQUIRE(aimdo_device_take_notices(device) == AIMDO_NOTICE_WRITTEN_WEIGHTS_STAY);
    require_that_it_stays(AIMDO_EXHAUSTED);
    REQUIRE(is_plain || aimdo_weights_move(set, OFFSETS) == AIMDO_EXHAUSTED);
    REQUIRE(reads_right(2) && reads_right_by(2, aimdo_weight_acquire_if_room));
    write_on(2, NULL);
    machine_set_available(PLENTY);
    REQUIRE(aimdo_vbar_shed(vbar, 1) == AIMDO_OK && !resident_pages() && host_is_right(2));
}

static void during_a_capture_it_stays(void) {
    REQUIRE(reads_right(0));
    write_on(2, NULL);
    aimdo_sim_set_capturing(1);
    aimdo_waive_fences(1);
    require_that_it_stays(AIMDO_CAPTURING);
    aimdo_waive_fences(0);
    aimdo_sim_set_capturing(0);
    REQUIRE(reads_right(2) && host_is_right(2) && !aimdo_device_take_notices(device));
}

/* ---- Graphs ---- */

typedef struct reader {
    aimdo_graph *graph;
    aimdo_sim_graph *captured;
    char seen[SIZE];
} reader;

static void capture(reader *self, int index) {
    REQUIRE(!aimdo_graph_create(device, &self->graph) && !aimdo_graph_begin_recording(self->graph));
    aimdo_sim_set_capturing(1);
    aimdo_sim_begin_graph(NULL);
    int64_t address = aimdo_weight_acquire(at(index), NULL);
    if (address <= 0) abort();
    aimdo_sim_download(self->seen, (uint64_t)address, SIZE, NULL);
    REQUIRE(aimdo_weight_release(at(index), (uint64_t)address, NULL) == AIMDO_OK);
    self->captured = aimdo_sim_end_graph();
    aimdo_sim_set_capturing(0);
    aimdo_graph_end_recording(self->graph);
}

static bool replays_right(reader *self, int index) {
    if (aimdo_graph_begin_launch(self->graph, NULL) != AIMDO_OK) return false;
    aimdo_sim_launch_graph(self->captured, NULL);
    return aimdo_graph_end_launch(self->graph, NULL) == AIMDO_OK &&
           is_all(self->seen, values[index]);
}

static void destroy(reader *self) {
    aimdo_sim_destroy_graph(self->captured);
    REQUIRE(aimdo_graph_destroy(self->graph) == AIMDO_OK);
}

static void graph_that_streams_it_sees_every_write(void) {
    reader self;
    stream_locked(0);
    capture(&self, 0);
    make_room();
    write_on(0, NULL);
    REQUIRE(replays_right(&self, 0) && evict_all() == AIMDO_OK);
    write_on(0, slow_stream);
    aimdo_sim_delay_stream(device->transfer->downloads, DELAY_NS);
    REQUIRE(replays_right(&self, 0));
    aimdo_sim_delay_stream(device->transfer->downloads, 0);
    destroy(&self);
}

static void graph_refills_its_home_only_after_the_download(void) {
    reader self;
    capture(&self, 0);
    stream_locked(0);
    write_on(0, slow_stream);
    REQUIRE(replays_right(&self, 0));
    destroy(&self);
}

static void graph_reads_it_at_home_if_it_could_not_leave(void) {
    reader self;
    write_on(2, NULL);
    fail_for_good("download");
    REQUIRE(evict_all() == AIMDO_DRIVER_FAILED);
    capture(&self, 2);
    REQUIRE(replays_right(&self, 2) && !host_is_right(2));
    stop_failing();
    destroy(&self);
}

/* ---- Threads ---- */

static void evict_until(void *done) {
    for (unsigned seed = 1; !*(atomic_bool *)done;) {
        machine_set_available(next_random(&seed, 4) ? PLENTY : 0);
        int status = aimdo_vbar_set_watermark(vbar, next_random(&seed, PAGES + 2) * PAGE_BYTES);
        REQUIRE(status == AIMDO_OK || status == AIMDO_EXHAUSTED);
        os_sleep_ns(RACING_DELAY_NS);
    }
}

static void another_thread_evicts_at_any_moment(void) {
    atomic_bool done = false;
    allow_prefetching();
    for (int i = 1; i < WEIGHTS; i++) REQUIRE(reads_right(i) && change_to_blank(i) == AIMDO_OK);
    aimdo_sim_delay_stream(slow_stream, RACING_DELAY_NS);
    os_thread *evictor = os_thread_start(evict_until, &done);
    for (unsigned seed = 2, round = 0; round < ROUNDS && !failures; round++) {
        int index = (int)next_random(&seed, WEIGHTS);
        write_on(index, slow_stream);
        aimdo_sim_wait_for_stream(slow_stream); /* as a program must, to read on another stream */
        REQUIRE(reads_right(index) && reads_right((index + 1) % WEIGHTS));
        if (round % 8 == 0) REQUIRE(aimdo_weights_settle(set) == AIMDO_OK);
    }
    done = true;
    os_thread_join(evictor);
    machine_set_available(PLENTY);
    REQUIRE(aimdo_weights_bring_back(set) == AIMDO_OK);
    for (int i = 0; i < WEIGHTS; i++) REQUIRE(host_is_right(i));
}

static void run(void (*test)(void)) {
    aimdo_weight_spec specs[WEIGHTS];
    if (failures) return;
    for (int i = 0; i < 2 * WEIGHTS; i++) {
        if (aimdo_host_buffer_create(SIZE, &buffers[i]) || aimdo_host_buffer_commit(buffers[i]))
            abort();
    }
    for (int i = 0; i < WEIGHTS; i++) {
        values[i] = (char)(1 + (32 * i));
        hosts[i] = memset(aimdo_host_buffer_address(buffers[i]), values[i], SIZE);
        specs[i] = spec_of(i);
        specs[i].on_demand = 1; /* so that it is only where a case puts it */
    }
    machine_set_available(PLENTY);
    aimdo_sim_delay_stream(slow_stream, DELAY_NS);
    plan(PLENTY);
    if (aimdo_vbar_create(device, PAGES * PAGE_BYTES, PAGE_BYTES, &vbar) ||
        aimdo_weights_create(vbar, specs, WEIGHTS, &set))
        abort();
    aimdo_device_take_notices(device);
    test();
    REQUIRE(aimdo_device_audit(device) == AIMDO_OK && (!set || !aimdo_weights_destroy(set)));
    REQUIRE(aimdo_vbar_destroy(vbar) == AIMDO_OK);
    REQUIRE(aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0}) == AIMDO_OK);
    for (int i = 0; i < 2 * WEIGHTS; i++) aimdo_host_buffer_destroy(buffers[i]);
    require_nothing_left();
}

static void run_cases(void) {
    run(write_stays_at_home_until_any_page_goes);
    run(only_what_goes_is_written_back);
    run(move_and_drop_and_close_write_back);
    run(discarded_write_never_reaches_the_host);
    run(lease_outlives_a_close);
    run(download_needs_no_stream_or_event); /* before there is that stream */
    run(unlocked_write_is_back_at_the_release);
    run(locked_write_is_awaited_by_whatever_comes_next);
    run(prefetch_does_not_overtake_a_download);
    run(no_shortcut_forgets_a_write);
    run(misuse_is_refused);
    run(write_in_the_ring_outdates_a_home_found_meanwhile);
    run(blank_source_is_filled_only_if_there_is_no_home);
    run(blank_source_is_filled_from_a_file_that_has_not_changed);
    run(without_ram_it_stays_and_says_why);
    run(during_a_capture_it_stays);
    run(graph_that_streams_it_sees_every_write);
    if (!is_plain) run(graph_refills_its_home_only_after_the_download); /* or its home moves */
    run(graph_reads_it_at_home_if_it_could_not_leave);
}

void write_weights(aimdo_device *opened, const char *scratch_path, const char *how) {
    device = opened;
    path = scratch_path;
    is_plain = strcmp(how, "plain") == 0;
    slow_stream = aimdo_sim_create_stream();
    if (strcmp(how, "threads") != 0) run_cases();
    run(another_thread_evicts_at_any_moment);
}
