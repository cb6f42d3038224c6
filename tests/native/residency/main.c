/* Drives the core and a reference model through the same random operations, and compares all that
 * a caller can see after each. Usage: residency SEED */
#include <stdio.h>

#include "../check.h"
#include "model.h"

enum { STEPS = 2500, MAX_PINS = 4, LONGEST = 3 };

typedef struct pin {
    int index, first, end;
} pin;

/* What a caller keeps of a range's last fault. */
typedef struct memory {
    int64_t signature;
    unsigned last_birth;
} memory;

static aimdo_device *device;
static aimdo_vbar *vbars[VBARS];
static model expected = {.limit = CAPACITY};
static memory memories[VBARS][PAGES][PAGES + 1];
static unsigned stamps[VBARS][PAGES];
static pin pins[MAX_PINS];
static int pin_count, hits, reloads, refusals;
static unsigned seed;
static void *slow_stream;

static int draw(int bound) { return (int)next_random(&seed, (unsigned)bound); }

static uint64_t bytes(int pages) { return (uint64_t)pages * PAGE_BYTES; }

static unsigned *stamp_of(int index, int page) {
    aimdo_vbar_info info;
    aimdo_vbar_describe(vbars[index], &info);
    return (unsigned *)(info.address + bytes(page));
}

static void check_contents(pin range, int64_t signature) {
    unsigned last_birth = 0;
    for (int i = range.first; i < range.end; i++) {
        unsigned birth = expected.vbars[range.index].births[i];
        if (birth > last_birth) last_birth = birth;
        if (stamps[range.index][i] == birth)
            REQUIRE(*stamp_of(range.index, i) == birth);
        else
            *stamp_of(range.index, i) = stamps[range.index][i] = birth;
    }
    memory *last = &memories[range.index][range.first][range.end];
    bool intact = last_birth == last->last_birth;
    REQUIRE((signature == last->signature) == intact);
    hits += intact;
    reloads += last->signature && !intact;
    *last = (memory){signature, last_birth};
}

static void unpin(void) {
    if (!pin_count) return;
    pin *place = &pins[draw(pin_count)];
    pin range = *place;
    *place = pins[--pin_count];
    /* As a kernel that is still queued. If its page goes first, the simulator counts it. */
    static unsigned sink;
    aimdo_sim_download(&sink, (uintptr_t)stamp_of(range.index, range.first), sizeof sink,
                       slow_stream);
    aimdo_range span = {vbars[range.index], bytes(range.first), bytes(range.end - range.first)};
    if (draw(2) || !aimdo_range_unpin(&span))
        REQUIRE(aimdo_vbar_unpin(span.vbar, span.offset, span.size) == AIMDO_OK);
    model_unpin(&expected, range.index, range.first, range.end);
}

static void fault(void) {
    if (pin_count == MAX_PINS) unpin();
    pin range = {draw(VBARS), draw(PAGES), 0};
    range.end =
        range.first + 1 + draw(PAGES - range.first < LONGEST ? PAGES - range.first : LONGEST);
    aimdo_range span = {vbars[range.index], bytes(range.first) + 1,
                        bytes(range.end - range.first) - 2};
    int64_t signature = draw(2) ? aimdo_range_pin(&span) : 0;
    if (!signature) signature = aimdo_vbar_fault(span.vbar, span.offset, span.size);
    bool room = model_fault(&expected, range.index, range.first, range.end);
    REQUIRE(room ? signature > 0 : signature == 0);
    refusals += !room;
    if (!room || failures) return;
    check_contents(range, signature);
    pins[pin_count++] = range;
}

static void prioritize(void) {
    int index = draw(VBARS);
    REQUIRE(aimdo_vbar_prioritize(vbars[index]) == AIMDO_OK);
    model_move_to(&expected, index, VBARS - 1);
    model_set_watermark(&expected, index, PAGES);
}

static void deprioritize(void) {
    int index = draw(VBARS);
    REQUIRE(aimdo_vbar_deprioritize(vbars[index]) == AIMDO_OK);
    model_move_to(&expected, index, 0);
}

static void set_watermark(void) {
    int index = draw(VBARS);
    int pages = draw(PAGES + 1);
    REQUIRE(aimdo_vbar_set_watermark(vbars[index], bytes(pages)) == AIMDO_OK);
    model_set_watermark(&expected, index, pages);
}

static void allocate(void) {
    int pages = 1 + draw(CAPACITY / 2);
    REQUIRE((aimdo_sim_allocate(bytes(pages)) == DRIVER_OK) == model_allocate(&expected, pages));
}

static void free_all(void) {
    aimdo_sim_free(bytes(expected.foreign));
    expected.foreign = 0;
    REQUIRE(aimdo_device_poll(device) == AIMDO_OK);
    model_poll(&expected);
}

static void set_limit(void) {
    expected.limit = 2 + draw(CAPACITY);
    REQUIRE(aimdo_device_set_budget(device, bytes(expected.limit), 0) == AIMDO_OK);
    model_poll(&expected);
}

static void create(int index) {
    REQUIRE(aimdo_vbar_create(device, bytes(PAGES), PAGE_BYTES, &vbars[index]) == AIMDO_OK);
    expected.vbars[index] = (model_vbar){.watermark = PAGES};
}

static void replace(void) {
    int index = draw(VBARS);
    for (int i = pin_count; i--;) {
        if (pins[i].index == index) pins[i] = pins[--pin_count];
    }
    REQUIRE(aimdo_vbar_destroy(vbars[index]) == AIMDO_OK);
    create(index);
    model_move_to(&expected, index, VBARS - 1);
}

static void compare(void) {
    REQUIRE(aimdo_device_audit(device) == AIMDO_OK);
    for (int index = 0; index < VBARS; index++) {
        const model_vbar *vbar = &expected.vbars[index];
        aimdo_vbar_info info;
        uint8_t flags[PAGES];
        aimdo_vbar_describe(vbars[index], &info);
        aimdo_vbar_list_pages(vbars[index], flags);
        REQUIRE(info.watermark_bytes == bytes(vbar->watermark));
        for (int i = 0; i < PAGES; i++)
            REQUIRE(flags[i] == (vbar->births[i] != 0) + (2 * (vbar->pins[i] > 0)));
    }
}

int main(int count, char **arguments) {
    static void (*const OPERATIONS[])(void) = {
        fault,    fault,    fault,      fault,      fault,        fault,
        fault,    fault,    fault,      fault,      fault,        unpin,
        unpin,    unpin,    prioritize, prioritize, deprioritize, set_watermark,
        allocate, free_all, free_all,   set_limit,  replace};
    seed = count > 1 ? (unsigned)strtoul(arguments[1], NULL, 10) : 0;
    aimdo_sim_set_capacity(bytes(CAPACITY));
    if (aimdo_device_open(0, &device) || aimdo_device_set_budget(device, bytes(CAPACITY), 0))
        return 2;
    aimdo_hooks_trust(device);
    slow_stream = aimdo_sim_create_stream();
    aimdo_sim_delay_stream(slow_stream, 100000);
    for (int index = 0; index < VBARS; index++) create(expected.order[index] = index);

    for (int step = 0; step < STEPS && !failures; step++) {
        int choice = draw(sizeof OPERATIONS / sizeof *OPERATIONS);
        OPERATIONS[choice]();
        compare();
        if (failures) (void)fprintf(stderr, "at step %d, in operation %d\n", step, choice);
    }
    REQUIRE(failures || (hits > STEPS / 100 && reloads > STEPS / 100 && refusals > STEPS / 100));
    free_all();
    for (int index = 0; index < VBARS; index++)
        REQUIRE(aimdo_vbar_destroy(vbars[index]) == AIMDO_OK);
    require_nothing_left();
    return failures != 0;
}
