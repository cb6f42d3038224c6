/* Allocations overflow into RAM and move: case by case, and then on several threads.
 * Usage: spill SEED */
#define _GNU_SOURCE
#include <string.h>
#include <unistd.h>

#include "allocator/pressure.h"
#include "device/device.h"
#include "spill.h"

#define DELAY_NS 30000000U
#define KEY 7
#define LIMIT (4 * CAPACITY)

aimdo_device *device;
uint64_t vram;
static void *slow_stream;
static _Thread_local bool has_key;

aimdo_spill_info spilled(void) {
    aimdo_spill_info info;
    aimdo_spill_describe(device, &info);
    return info;
}

uint64_t allocate(uint64_t size) {
    uint64_t address = 0;
    return aimdo_sim_malloc(&address, size, 1, NULL) == DRIVER_OK ? address : 0;
}

void release(uint64_t address) {
    if (address) REQUIRE(aimdo_sim_free_address(address, 1, NULL) == DRIVER_OK);
}

bool is_in_ram(uint64_t address) { return aimdo_spill_is_in_ram(device, address); }

static bool overflows(uint64_t size) {
    uint64_t address = allocate(size);
    bool in_ram = is_in_ram(address);
    release(address);
    return in_ram;
}

static void set_key(uint16_t key, bool included) { has_key = included && key == KEY; }

static void only_a_models_run_overflows(void) {
    aimdo_thread_set_in_call(0);
    REQUIRE(!aimdo_thread_runs_a_model() && !allocate(MIB));
    aimdo_thread_linger();
    REQUIRE(running_a_model() && !aimdo_thread_runs_a_model());
    aimdo_thread_set_in_call(0);
    running_note_use();
    REQUIRE(aimdo_thread_runs_a_model() && !running_a_call());
    aimdo_sim_set_capturing(1);
    REQUIRE(!allocate(MIB) && spilled().captures == 1);
    aimdo_sim_set_capturing(0);
    REQUIRE(aimdo_sim_allocate(MIB) == DRIVER_OUT_OF_MEMORY); /* it has no address */
    REQUIRE(!has_key && overflows(MIB) && has_key);
    aimdo_thread_set_in_call(0);
    REQUIRE(overflows(2 * CAPACITY) && spilled().overflowed_bytes == MIB + (2 * CAPACITY));
    aimdo_spill_set_limit(device, 0);
    REQUIRE(!allocate(MIB) && spilled().refusals == 0);
}

static void ram_is_given_on_request_or_not_at_all(void) {
    aimdo_spill_info before = spilled();
    aimdo_sim_free(MIB);
    aimdo_spill_ask_for_ram(1);
    uint64_t address = 0;
    REQUIRE(aimdo_sim_malloc(&address, 1000, 0, NULL) == DRIVER_OK);
    REQUIRE(is_in_ram(address + 999) && !is_in_ram(address + 1000) && !overflows(1000));
    REQUIRE(!pressure_takes_free(address + 1, NULL));
    release(address);
    const uint64_t refused[] = {0, LIMIT + 1, UINT64_MAX};
    for (int i = 0; i < 3; i++) {
        aimdo_spill_ask_for_ram(1);
        REQUIRE(!allocate(refused[i]));
    }
    aimdo_spill_ask_for_ram(1);
    REQUIRE(aimdo_sim_allocate(MIB) == DRIVER_OUT_OF_MEMORY);
    REQUIRE(!has_key && spilled().overflowed_bytes == before.overflowed_bytes);
    REQUIRE(spilled().refusals == before.refusals + 4);
    REQUIRE(aimdo_sim_allocate_unseen(MIB) == DRIVER_OK);
}

static void smallest_block_that_suits_is_reused(void) {
    uint64_t blocks[] = {allocate(4 * MIB), allocate(2 * MIB), allocate(6 * MIB)};
    for (int i = 0; i < 3; i++) release(blocks[i]);
    REQUIRE(allocate(3 * MIB) == blocks[0] && allocate(MIB) == blocks[1]);
    REQUIRE(overflows(MIB) && spilled().locked_bytes == 14 * MIB);
    release(blocks[0]);
    release(blocks[1]);
    aimdo_sim_limit_locks(14 * MIB);
    REQUIRE(overflows(12 * MIB) && !allocate(15 * MIB));
    aimdo_sim_limit_locks(0);
}

static void block_is_reused_only_after_queued_work(void) {
    char seen = 0;
    uint64_t address = allocate(MIB);
    if (!address) abort();
    *(char *)address = 1;
    aimdo_sim_download(&seen, address, 1, slow_stream);
    release(address);
    REQUIRE(allocate(MIB) == address);
    *(char *)address = 2;
    aimdo_sim_wait_for_stream(slow_stream);
    REQUIRE(seen == 1);
    release(address);
}

static uint64_t fence_count(void) {
    aimdo_sim_info info;
    aimdo_sim_describe(&info);
    return info.fences;
}

static void trim(void *unused) {
    (void)unused;
    aimdo_spill_trim(device);
}

static void trim_does_not_cost_another_thread_its_room(void) {
    static char seen;
    aimdo_spill_set_limit(device, PAGE_BYTES);
    REQUIRE(overflows(MIB));
    aimdo_sim_download(&seen, vram, 1, slow_stream);
    uint64_t fences = fence_count();
    os_thread *trimmer = os_thread_start(trim, NULL);
    while (fence_count() == fences) os_sleep_ns(DELAY_NS / 100);
    aimdo_spill_ask_for_ram(1); /* since looking for VRAM would wait for that fence */
    uint64_t during_trim = allocate(MIB);
    REQUIRE(is_in_ram(during_trim));
    os_thread_join(trimmer);
    release(during_trim);
}

static int refuse(void *unused) {
    (void)unused;
    return DRIVER_OUT_OF_MEMORY;
}

static int grant(void *unused) {
    (void)unused;
    return DRIVER_OK;
}

static void cache_goes_first_and_pieces_go_where_the_driver_can(void) {
    allocation piece = {0, MIB, MIB, true, refuse, .is_cached = true, .is_piece = true};
    for (int i = 0; i < 3; i++) {
        piece.attempt_in_ram = i == 2 ? refuse : NULL;
        REQUIRE(pressure_allocate(&piece) == DRIVER_OUT_OF_MEMORY);
        REQUIRE(aimdo_device_take_notices(device) == (i ? AIMDO_NOTICE_SEGMENTS_CANNOT_SPILL : 0));
    }
    piece.attempt_in_ram = grant;
    pressure_settle(0);
    REQUIRE(pressure_allocate(&piece) == DRIVER_OUT_OF_MEMORY);
    REQUIRE(pressure_allocate(&piece) == DRIVER_OK && spilled().piece_bytes == MIB);
    piece.size = piece.growth_bytes = 2 * MIB;
    REQUIRE(pressure_allocate(&piece) == DRIVER_OK);
    aimdo_spill_set_limit(device, 1);
    REQUIRE(pressure_allocate(&piece) == DRIVER_OUT_OF_MEMORY);
    REQUIRE(!aimdo_device_take_notices(device));

    aimdo_spill_set_limit(device, LIMIT);
    uint64_t run_bytes = 0;
    while (run_bytes <= LIMIT && pressure_allocate(&piece) == DRIVER_OK) run_bytes += piece.size;
    REQUIRE(run_bytes == CAPACITY);
}

static void system_pages_only_if_nothing_can_be_locked(void) {
    uint64_t address = 0;
    allocation request = {0, MIB, MIB, true, grant, .address = &address};
    device->adapter.is_paged = true;
    REQUIRE(pressure_allocate(&request) == DRIVER_OK && is_in_ram(address));
    REQUIRE(!aimdo_device_take_notices(device));
    uint64_t lent = address;
    aimdo_spill_set_limit(device, 1);
    REQUIRE(pressure_allocate(&request) == DRIVER_OK && spilled().lent_bytes == MIB);
    REQUIRE(aimdo_device_take_notices(device) == AIMDO_NOTICE_SYSTEM_PAGES);
    request.growth_bytes = 0;
    REQUIRE(pressure_allocate(&request) == DRIVER_OK && !aimdo_device_take_notices(device));
    device->adapter.is_paged = false;
    release(lent);
}

static void tensors_leave_the_ring_and_half_of_the_reserve(void) {
    aimdo_vbar *vbar = NULL;
    aimdo_sim_free(10 * MIB);
    aimdo_transfer_plan plan = {2 * PAGE_BYTES, PAGE_BYTES, 0, LIMIT};
    REQUIRE(!aimdo_transfer_set_plan(device, &plan));
    REQUIRE(!aimdo_device_set_budget(device, UINT64_MAX, 2 * MIB));
    REQUIRE(!aimdo_vbar_create(device, PAGE_BYTES, PAGE_BYTES, &vbar));
    char host[8] = {0};
    aimdo_weights *set = NULL;
    aimdo_weight_spec spec = {(uintptr_t)host, .size = sizeof host};
    if (aimdo_weights_create(vbar, &spec, 1, &set)) abort();
    aimdo_weight *weight = aimdo_weights_at(set, 0);
    REQUIRE(!aimdo_vbar_set_watermark(vbar, 0)); /* so that it streams once, and then stays */
    for (int i = 0; i < 2; i++) {
        REQUIRE(!aimdo_weight_release(weight, (uint64_t)aimdo_weight_acquire(weight, NULL), NULL));
        REQUIRE(!aimdo_vbar_prioritize(vbar));
    }
    REQUIRE(aimdo_spill_room_bytes(device) == 4 * MIB);
    REQUIRE(!overflows(1000) && !overflows(5 * MIB) && overflows(6 * MIB));
    REQUIRE(!aimdo_weights_destroy(set) && !aimdo_vbar_destroy(vbar));
    REQUIRE(!aimdo_transfer_set_plan(device, &(aimdo_transfer_plan){0}));
    REQUIRE(!aimdo_device_set_budget(device, UINT64_MAX, 0));
    REQUIRE(aimdo_sim_allocate_unseen(10 * MIB) == DRIVER_OK);
}

static uint64_t begin_paging(void *stream) {
    uint64_t address = 0;
    aimdo_sim_free(10 * MIB);
    aimdo_spill_watch_thread(1);
    aimdo_spill_use_pages(PAGE_BYTES);
    if (aimdo_sim_malloc(&address, 8 * MIB, 1, stream) || !address || sim_size_of_token(address))
        abort();
    return address;
}

static void end_paging(void) {
    aimdo_spill_use_pages(0);
    aimdo_spill_release_pages(device);
    REQUIRE(aimdo_sim_allocate_unseen(10 * MIB) == DRIVER_OK);
}

static void pages_wait_for_the_stream_that_had_them(void) {
    char seen = 0;
    uint64_t address = begin_paging(slow_stream);
    uint64_t fences = fence_count();
    uint64_t again = 0;
    *(char *)address = 1;
    aimdo_sim_download(&seen, address, 1, slow_stream);
    REQUIRE(!aimdo_sim_free_address(address, 1, slow_stream));
    REQUIRE(!aimdo_sim_malloc(&again, 8 * MIB, 1, slow_stream));
    REQUIRE(again == address && fence_count() == fences);
    REQUIRE(!aimdo_sim_free_address(address, 1, slow_stream) && allocate(8 * MIB) == address);
    *(char *)address = 2;
    aimdo_sim_wait_for_stream(slow_stream);
    REQUIRE(seen == 1);

    /* Here they can be neither kept for their stream nor given back. */
    aimdo_sim_set_capturing(1);
    REQUIRE(!aimdo_sim_free_address(address, 1, slow_stream));
    aimdo_sim_set_capturing(0);
    fences = fence_count();
    REQUIRE(allocate(8 * MIB) == address && fence_count() > fences);
    REQUIRE(overflows(8 * MIB) && overflows(CAPACITY + 1) && !allocate(UINT64_MAX / 4));
    release(address);
    end_paging();
}

static void idle_pages_give_way_to_any_allocation(void) {
    release(begin_paging(NULL));
    REQUIRE(aimdo_spill_room_bytes(device) == 10 * MIB && !overflows(4 * MIB));
    REQUIRE(aimdo_sim_allocate(10 * MIB) == DRIVER_OK); /* which could not overflow */
    aimdo_sim_free(10 * MIB);
    end_paging();
}

static void move_waits_for_queued_writes_and_stays_in_its_block(void) {
    const aimdo_threads none = {0};
    const char written = 5;
    uint64_t address = allocate(1000);
    uint64_t storage[AIMDO_DATA_POINTER_WORDS] = {vram};
    uint64_t other[AIMDO_DATA_POINTER_WORDS] = {address};
    REQUIRE(aimdo_spill_move(device, &(aimdo_move){(uintptr_t)storage, (uintptr_t)other, 1001, 1},
                             1, &none, 0) == AIMDO_MISUSE);
    aimdo_move move = {(uintptr_t)storage, (uintptr_t)other, 1000, 0};
    REQUIRE(aimdo_spill_move(device, &move, 1, &none, 0) == AIMDO_MISUSE);
    move.to_ram = 1;
    aimdo_sim_fail("create_stream", 0, UINT64_MAX, DRIVER_UNKNOWN_ERROR);
    REQUIRE(aimdo_spill_move(device, &move, 1, &none, 0) == AIMDO_DRIVER_FAILED);
    aimdo_sim_fail("", 0, 0, 0);
    REQUIRE(storage[0] == vram && other[0] == address);

    ((char *)vram)[1] = written;
    aimdo_sim_download((void *)vram, vram + 1, 1, slow_stream);
    REQUIRE(aimdo_spill_move(device, &move, 1, &none, 0) == AIMDO_OK);
    REQUIRE(*(char *)storage[0] == written && storage[0] == address);
    uint64_t fences = fence_count();
    move.to_ram = 0;
    REQUIRE(!aimdo_spill_move(device, &move, 1, &none, aimdo_threads_await_sleep(&none)));
    REQUIRE(storage[0] == vram && fence_count() == fences);
    release(address);
}

static struct {
    _Atomic uint64_t id;
    atomic_bool may_sleep;
    int pipe[2];
} neighbour;

static void spin_and_then_sleep(void *unused) {
    (void)unused;
    neighbour.id = (uint64_t)gettid();
    while (!neighbour.may_sleep) {
    }
    char byte = 0;
    REQUIRE(read(neighbour.pipe[0], &byte, 1) == 1);
}

static void move_fences_again_if_another_thread_has_run(void) {
    if (pipe(neighbour.pipe)) abort();
    os_thread *thread = os_thread_start(spin_and_then_sleep, NULL);
    while (!neighbour.id) os_sleep_ns(DELAY_NS / 100);
    const aimdo_threads threads = {&(uint64_t){neighbour.id}, 1};
    REQUIRE(aimdo_threads_await_sleep(&threads) == 0);
    neighbour.may_sleep = true;
    uint64_t progress = 0;
    for (int tries = 0; tries < 40 && !progress; tries++)
        progress = aimdo_threads_await_sleep(&threads);
    uint64_t fences = fence_count();
    REQUIRE(!aimdo_spill_move(device, NULL, 0, &threads, progress) && fence_count() == fences);
    REQUIRE(write(neighbour.pipe[1], "", 1) == 1);
    os_thread_join(thread);
    REQUIRE(!aimdo_spill_move(device, NULL, 0, &threads, progress) && fence_count() > fences);
}

static void write_late(uint64_t address, char value) {
    driver_scope scope;
    driver.enter(&device->hardware, &scope);
    REQUIRE(driver.upload(address, &value, 1, slow_stream) == DRIVER_OK);
    driver.leave(&device->hardware, &scope);
}

static void copies_keep_their_place_in_a_stream(void) {
    uint64_t in_ram = allocate(MIB);
    if (!in_ram) abort();
    *(char *)vram = *(char *)(vram + 1) = *(char *)in_ram = 0;
    write_late(vram, 1);
    int64_t out = aimdo_spill_copy(device, in_ram, vram, 1, slow_stream);
    REQUIRE(out >= 0 && !aimdo_spill_await_copy(device, out, NULL) && *(char *)in_ram == 1);

    aimdo_sim_delay_stream(device->spill.lanes[1].stream, DELAY_NS);
    *(char *)vram = 2;
    out = aimdo_spill_copy(device, in_ram, vram, 1, NULL);
    aimdo_sim_fail("order_after_event", 0, DRIVER_TRIES, DRIVER_UNKNOWN_ERROR);
    REQUIRE(!aimdo_spill_await_copy(device, out, NULL) && *(char *)in_ram == 2);
    *(char *)vram = 3;
    aimdo_sim_fail("record_event", 1, DRIVER_TRIES, DRIVER_UNKNOWN_ERROR);
    REQUIRE(aimdo_spill_copy(device, in_ram, vram, 1, NULL) == AIMDO_DRIVER_FAILED);
    REQUIRE(*(char *)in_ram == 3); /* so it does not land once its memory is another's */
    aimdo_sim_delay_stream(device->spill.lanes[1].stream, 0);

    int64_t back = aimdo_spill_copy(device, vram + 1, in_ram, 1, NULL);
    for (int i = 0; i < SPILL_LANE_EVENTS; i++) /* its event serves another by then */
        REQUIRE(aimdo_spill_copy(device, vram, in_ram, 1, NULL) > back);
    REQUIRE(!aimdo_spill_await_copy(device, back, NULL) && *(char *)(vram + 1) == 3);
    REQUIRE(aimdo_spill_await_copy(device, out + 2, NULL) == AIMDO_MISUSE);
    REQUIRE(aimdo_spill_copy(device, vram, vram + 1, 1, NULL) == AIMDO_MISUSE);
    release(in_ram);
}

static void (*const CASES[])(void) = {
    only_a_models_run_overflows,
    ram_is_given_on_request_or_not_at_all,
    smallest_block_that_suits_is_reused,
    block_is_reused_only_after_queued_work,
    trim_does_not_cost_another_thread_its_room,
    cache_goes_first_and_pieces_go_where_the_driver_can,
    system_pages_only_if_nothing_can_be_locked,
    tensors_leave_the_ring_and_half_of_the_reserve,
    pages_wait_for_the_stream_that_had_them,
    idle_pages_give_way_to_any_allocation,
    move_waits_for_queued_writes_and_stays_in_its_block,
    move_fences_again_if_another_thread_has_run,
    copies_keep_their_place_in_a_stream,
};

int main(int count, char **arguments) {
    aimdo_vbar *vbar = NULL;
    aimdo_vbar_info info;
    aimdo_sim_set_capacity(CAPACITY);
    if (aimdo_device_open(0, &device) || aimdo_device_set_budget(device, UINT64_MAX, 0) ||
        aimdo_vbar_create(device, PAGE_BYTES, PAGE_BYTES, &vbar) ||
        aimdo_vbar_hold(vbar, 0, PAGE_BYTES) || aimdo_sim_allocate_unseen(CAPACITY - PAGE_BYTES))
        return 2;
    aimdo_vbar_describe(vbar, &info);
    vram = info.address;
    slow_stream = aimdo_sim_create_stream();
    aimdo_sim_delay_stream(slow_stream, DELAY_NS);
    aimdo_spill_watch_thread(0); /* before there is a key */
    aimdo_spill_set_key(set_key, KEY);

    for (size_t i = 0; i < sizeof CASES / sizeof *CASES && !failures; i++) {
        aimdo_device_take_notices(device);
        aimdo_spill_set_limit(device, LIMIT);
        aimdo_thread_set_in_call(1);
        CASES[i]();
        aimdo_spill_watch_thread(0);
        aimdo_spill_trim(device);
        REQUIRE(!has_key && spilled().lent_bytes == 0 && spilled().locked_bytes == 0);
    }
    if (!failures) stress_spilling(count > 1 ? (unsigned)strtoul(arguments[1], NULL, 10) : 0);
    aimdo_sim_free(CAPACITY - PAGE_BYTES);
    REQUIRE(aimdo_vbar_destroy(vbar) == AIMDO_OK);
    require_nothing_left();
    return failures != 0;
}
