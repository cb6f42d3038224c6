#include "host/ram_budget.h"

#include <stdatomic.h>

#include "base/os.h"

#define RAM_PER_MARGIN 16
#define MAX_MARGIN_BYTES (4ULL << 30U)
/* In halves of the margin. Copies leave the most, since they take a moment to give back. They go
 * before what is needed would be refused, and leave a gap so as not to come straight back. The
 * cache gives way by itself, so it only leaves room for the program's code. */
enum { CACHE_HALVES = 1, NEEDED_HALVES = 2, GIVING_BACK_HALVES = 3, COPY_HALVES = 4 };
/* Copies are given back by a poll, which runs a few times a second. */
#define PATIENCE_NS 1000000000U
#define LOOK_NS 2000000U

static _Atomic int64_t counted[RAM_PROGRAMS + 1];
static _Atomic int64_t limit_bytes = INT64_MAX;
static _Atomic int64_t awaited_bytes;
static _Atomic int64_t kept_copy_bytes; /* which the last wait saw stay */

void aimdo_ram_set_limit(uint64_t bytes) { limit_bytes = (int64_t)least(bytes, INT64_MAX); }

void ram_count(ram_kind kind, int64_t bytes) {
    counted[kind] += bytes;
    if (kind == RAM_COPY || kind == RAM_FILE_PAGES) kept_copy_bytes = 0;
}

void aimdo_ram_set_callers_copies(uint64_t bytes) {
    static _Atomic int64_t before;
    ram_count(RAM_COPY, (int64_t)bytes - atomic_exchange(&before, (int64_t)bytes));
}

static int64_t copy_bytes(void) { return counted[RAM_COPY] + counted[RAM_FILE_PAGES]; }

uint64_t aimdo_ram_own_bytes(void) { return (uint64_t)(counted[RAM_NEEDED] + copy_bytes()); }

static int64_t half_margin_bytes(os_ram ram) {
    return (int64_t)least(ram.total_bytes / RAM_PER_MARGIN, MAX_MARGIN_BYTES) / 2;
}

static int64_t left_above(os_ram ram, int halves) {
    return (int64_t)ram.available_bytes - counted[RAM_FILE_PAGES] -
           (halves * half_margin_bytes(ram));
}

int64_t ram_room_under_limit(ram_kind kind) {
    return kind == RAM_PROGRAMS ? INT64_MAX : limit_bytes - (int64_t)aimdo_ram_own_bytes();
}

int64_t ram_room_in_system(ram_kind kind) {
    static const int HALVES[] = {NEEDED_HALVES, COPY_HALVES, COPY_HALVES, CACHE_HALVES};
    return left_above(os_measure_ram(), HALVES[kind]);
}

int64_t ram_room(ram_kind kind) {
    return lesser(ram_room_under_limit(kind), ram_room_in_system(kind));
}

int64_t aimdo_ram_room_for_copies(void) { return ram_room(RAM_COPY); }

int64_t aimdo_ram_room_for_program(void) { return ram_room_in_system(RAM_NEEDED); }

uint64_t ram_cache_bytes(void) {
    os_ram ram = os_measure_ram();
    uint64_t margin_bytes = (uint64_t)(CACHE_HALVES * half_margin_bytes(ram));
    return ram.cacheable_bytes - least(ram.cacheable_bytes, margin_bytes);
}

uint64_t aimdo_ram_excess_bytes(void) {
    os_ram ram = os_measure_ram();
    int64_t awaited = awaited_bytes;
    int64_t room = ram_room_under_limit(RAM_NEEDED);
    if (left_above(ram, GIVING_BACK_HALVES) < awaited)
        room = lesser(room, left_above(ram, COPY_HALVES));
    return room < awaited ? (uint64_t)(awaited - room) : 0;
}

bool ram_await_room(uint64_t size) {
    int64_t wanted = (int64_t)least(size, INT64_MAX / 4);
    int64_t room = ram_room(RAM_NEEDED);
    int64_t copies = copy_bytes();
    if (room >= wanted || room < wanted - copies || copies == kept_copy_bytes)
        return room >= wanted;
    awaited_bytes += wanted;
    for (uint64_t since = os_now_ns(); room < wanted && os_now_ns() - since < PATIENCE_NS;) {
        os_sleep_ns(LOOK_NS);
        if (copy_bytes() < copies) since = os_now_ns();
        copies = lesser(copies, copy_bytes());
        room = ram_room(RAM_NEEDED);
    }
    awaited_bytes -= wanted;
    if (room < wanted) kept_copy_bytes = copy_bytes();
    return room >= wanted;
}
