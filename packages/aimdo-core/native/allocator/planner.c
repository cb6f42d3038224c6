/* The script says where an allocation was put last time, and the arena whether that is still free.
 * So no departure from the script, and nothing that outlives its scope, can make two overlap.
 *
 * A captured graph uses its temporaries at every replay, long after they were freed. So what is
 * allocated during a capture has an arena of its own. */
#include "allocator/planner.h"

#include <stdlib.h>

#include "allocator/arena.h"
#include "allocator/script.h"

#define MAX_DEPTH 64

typedef struct scope {
    uint64_t serial, live_count;
    uint32_t step;
    bool broke;
} scope;

struct aimdo_planner {
    aimdo_planner *next;
    aimdo_device *device;
    arena arenas[ARENA_COUNT];
    script script;
    void *stream, *event;
    uint64_t thread; /* 0 between passes */
    bool paused, aborted;
    unsigned depth;
    scope scopes[MAX_DEPTH];
    uint64_t serial, peak_bytes, outliving_count, break_count;
};

static os_mutex lock;
static _Atomic(aimdo_planner *) planners;

static aimdo_planner *this_threads_planner(void) {
    aimdo_planner *found = planners;
    while (found && found->thread != aimdo_thread_number()) found = found->next;
    return found;
}

static int unlock_with(int status) {
    os_unlock(&lock);
    return status;
}

static scope *innermost(aimdo_planner *self) { return &self->scopes[self->depth - 1]; }

/* A step has been reserved. */
static uint32_t follow(aimdo_planner *self, step_kind kind, uint64_t key) {
    scope *current = innermost(self);
    bool broke = false;
    uint32_t at = script_follow(&self->script, current->step, kind, key, &broke);
    self->break_count += broke && !current->broke;
    current->broke = current->broke || broke;
    if (kind != STEP_SCOPE) current->step = at;
    return at;
}

/* Memory is reused at once, which is safe only in the order of one stream. */
static void order_after(aimdo_planner *self, void *earlier, void *later) {
    /* A capture may not wait for work outside it, and its owner has put the streams in order. */
    if (earlier == later || !self->peak_bytes || aimdo_capture_active()) return;
    driver_scope entered = device_begin_resize(self->device);
    int code = self->event ? DRIVER_OK : driver.create_event(EVENT_ORDERS_STREAMS, &self->event);
    if (code == DRIVER_OK) code = driver.record_event(self->event, earlier);
    if (code == DRIVER_OK) code = driver.order_after_event(later, self->event);
    if (code != DRIVER_OK) device_fence();
    device_end_resize(self->device, entered);
}

/* ---- The hooks ---- */

/* A span's owner is the serial of its scope, and its tag is the step that allocated it. */
static int allocate(aimdo_planner *self, uint64_t size, uint64_t *address) {
    arena_kind kind =
        aimdo_capture_active() && driver.is_capturing(self->stream) ? ARENA_CAPTURED : ARENA_EAGER;
    uint32_t known = script_find(&self->script, innermost(self)->step, STEP_ALLOCATE, size);
    uint64_t last_address = known ? self->script.steps[known].addresses[kind] : 0;
    span *taken = NULL;
    int status = arena_take(&self->arenas[kind], size, last_address, &taken);
    if (status != AIMDO_OK) return status == AIMDO_PAGEOUT_FAILED ? status : 0;
    *address = taken->address;
    taken->tag = follow(self, STEP_ALLOCATE, size);
    if (!last_address) self->script.steps[taken->tag].addresses[kind] = *address;
    taken->owner = innermost(self)->serial;
    innermost(self)->live_count++;
    self->peak_bytes = greatest(self->peak_bytes, self->arenas[ARENA_EAGER].used_bytes +
                                                      self->arenas[ARENA_CAPTURED].used_bytes);
    return 1;
}

int planner_allocate(const aimdo_device *device, uint64_t size, const void *stream,
                     uint64_t *address) {
    if (!planners || !device || !address || !size || size > device->hardware.total_bytes) return 0;
    os_lock(&lock);
    aimdo_planner *self = this_threads_planner();
    bool ours = self && !self->paused && self->device == device && self->stream == stream &&
                script_reserve_step(&self->script);
    return unlock_with(ours ? allocate(self, size, address) : 0);
}

static void note_free(aimdo_planner *self, const span *taken, void *stream) {
    scope *owner = self->scopes;
    while (owner < self->scopes + self->depth && owner->serial != taken->owner) owner++;
    if (owner < self->scopes + self->depth) {
        owner->live_count--;
        /* Other frees are no part of the scope's sequence: they differ from turn to turn. */
        if (owner == innermost(self) && self->thread == aimdo_thread_number() &&
            script_reserve_step(&self->script))
            follow(self, STEP_FREE, taken->tag);
    }
    if (!self->aborted) order_after(self, stream, self->stream);
}

static bool release(aimdo_planner *self, uint64_t address, void *stream) {
    for (arena *each = self->arenas; each < self->arenas + ARENA_COUNT; each++) {
        span *taken = arena_find(each, address);
        if (!taken) continue;
        note_free(self, taken, stream);
        arena_give_back(each, address);
        return true;
    }
    return false;
}

bool planner_free(uint64_t address, void *stream) {
    if (!planners) return false;
    os_lock(&lock);
    aimdo_planner *owner = planners;
    while (owner && !release(owner, address, stream)) owner = owner->next;
    return unlock_with(owner != NULL);
}

/* ---- The owner ---- */

int aimdo_planner_create(aimdo_device *device, void *stream, aimdo_planner **created) {
    aimdo_planner *self = calloc(1, sizeof *self);
    if (!self) return fail(AIMDO_EXHAUSTED, "no host memory for a planner");
    self->device = self->arenas[ARENA_EAGER].device = self->arenas[ARENA_CAPTURED].device = device;
    self->stream = stream;
    os_lock(&lock);
    self->next = planners;
    planners = *created = self;
    return unlock_with(AIMDO_OK);
}

static int check_active(const aimdo_planner *self) {
    return self->thread == aimdo_thread_number()
               ? AIMDO_OK
               : fail(AIMDO_MISUSE, "it is not active on this thread");
}

static int check_idle(const aimdo_planner *self) {
    if (self->aborted) return fail(AIMDO_MISUSE, "it has been aborted; record a new one");
    if (self->thread) return fail(AIMDO_MISUSE, "its last pass has not ended");
    if (this_threads_planner()) return fail(AIMDO_MISUSE, "another is active on this thread");
    return AIMDO_OK;
}

int aimdo_planner_enter(aimdo_planner *planner, uint64_t name) {
    os_lock(&lock);
    int status = name ? check_active(planner) : check_idle(planner);
    if (status != AIMDO_OK) return unlock_with(status);
    if (planner->depth == MAX_DEPTH)
        return unlock_with(fail(AIMDO_MISUSE, "scopes nest at most %d deep", MAX_DEPTH));
    if (!name) script_forget_if_long(&planner->script);
    if (!script_reserve_step(&planner->script))
        return unlock_with(fail(AIMDO_EXHAUSTED, "no host memory for a planner"));
    uint32_t start = name ? follow(planner, STEP_SCOPE, name) : SCRIPT_START;
    planner->scopes[planner->depth++] = (scope){.serial = ++planner->serial, .step = start};
    planner->thread = aimdo_thread_number();
    return unlock_with(AIMDO_OK);
}

static void leave(aimdo_planner *self) {
    self->outliving_count += innermost(self)->live_count;
    if (--self->depth) return;
    self->thread = 0;
    self->paused = false;
}

int aimdo_planner_leave(aimdo_planner *planner) {
    os_lock(&lock);
    int status = check_active(planner);
    if (status != AIMDO_OK) return unlock_with(status);
    if (script_reserve_step(&planner->script)) follow(planner, STEP_END, 0);
    bool broke = innermost(planner)->broke;
    leave(planner);
    return unlock_with(broke);
}

int aimdo_planner_set_paused(aimdo_planner *planner, int paused) {
    os_lock(&lock);
    int status = check_active(planner);
    if (status == AIMDO_OK) planner->paused = paused != 0;
    return unlock_with(status);
}

int aimdo_planner_follow(aimdo_planner *planner, void *stream) {
    os_lock(&lock);
    int status = planner->thread ? check_active(planner) : AIMDO_OK;
    if (status != AIMDO_OK) return unlock_with(status);
    order_after(planner, planner->stream, stream);
    planner->stream = stream;
    return unlock_with(AIMDO_OK);
}

void aimdo_planner_abort(aimdo_planner *planner) {
    os_lock(&lock);
    while (planner->depth) leave(planner);
    planner->aborted = true;
    os_unlock(&lock);
}

void aimdo_planner_describe(aimdo_planner *planner, aimdo_planner_info *info) {
    os_lock(&lock);
    *info = (aimdo_planner_info){.peak_bytes = planner->peak_bytes,
                                 .outliving_count = planner->outliving_count,
                                 .break_count = planner->break_count};
    for (int i = 0; i < ARENA_COUNT; i++) {
        info->spanned_bytes += planner->arenas[i].spanned_bytes;
        info->held_bytes += planner->arenas[i].held_bytes;
    }
    os_unlock(&lock);
}

int aimdo_planner_destroy(aimdo_planner *planner) {
    aimdo_planner_abort(planner);
    os_lock(&lock);
    int eager = arena_release(&planner->arenas[ARENA_EAGER]);
    int captured = arena_release(&planner->arenas[ARENA_CAPTURED]);
    if (eager || captured) return unlock_with(eager ? eager : captured);
    aimdo_planner *before = planners;
    while (before != planner && before->next != planner) before = before->next;
    if (before == planner)
        planners = planner->next;
    else
        before->next = planner->next;
    os_unlock(&lock);

    driver_scope entered = device_begin_resize(planner->device);
    if (planner->event) driver.destroy_event(planner->event);
    device_end_resize(planner->device, entered);
    free(planner->script.steps);
    free(planner);
    return AIMDO_OK;
}
