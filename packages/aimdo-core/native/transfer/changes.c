#include "transfer/changes.h"

#include <stdlib.h>

#include "host/file_check.h"
#include "host/ram_budget.h"
#include "residency/reshape.h"
#include "transfer/graph_reads.h"
#include "transfer/lease_table.h"
#include "transfer/locked_copy.h"
#include "transfer/pagelock.h"
#include "transfer/ram_share.h"
#include "transfer/written.h"

#define MAX_WEIGHTS (1U << 24U)

int check_home(const aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    if (size && offset <= vbar->size && size <= vbar->size - offset) return AIMDO_OK;
    return fail(AIMDO_MISUSE, "a weight lies outside its VBAR");
}

static int fail_closed(void) { return fail(AIMDO_CLOSED, "the weight has been moved"); }

/* ---- Sources ---- */

static uint64_t home_bytes(const aimdo_weight_spec *spec) {
    return spec->derived_bytes ? spec->derived_bytes : spec->size;
}

static void take_source(aimdo_weight *weight, const aimdo_weight_spec *spec) {
    weight->host = (host_source){.size = spec->size, .file = spec->file};
    if (spec->file)
        weight->host.file_offset = spec->source;
    else
        weight->host.address = (const char *)(uintptr_t)spec->source;
    weight->locked =
        (locked_part){.address = weight->host.address, .size = spec->page_locked ? spec->size : 0};
    weight->locked_by_owner = spec->page_locked != 0;
    weight->lock_refused = weight->is_only_on_disk = false;
    weight->size = home_bytes(spec);
    weight->derived = spec->derived_bytes != 0;
    weight->writable = spec->writable && !spec->file && !weight->derived;
    weight->dirty.host_is_blank = false;
}

/* On success nothing reads its source, nor refers to it but `host`. */
static int let_go_of_source(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    aimdo_hazard_revoke();
    int status = written_bring_back(weight);
    if (status == AIMDO_OK)
        status = graphs_lose(weight, PLACE_SOURCE, "a weight that it streams has been changed");
    if (status != AIMDO_OK) return status;
    if (weight->uploaded) {
        /* If either finds a fault, it marks the copy as not valid. */
        upload_finish_queuing(&engine->uploads, &weight->home);
        if (weight->home.in_flight) upload_check_source(&weight->home);
        weight->home.source.file = NULL;
        ring_forget(&engine->ring, weight);
        transfer_restart_prefetch(engine);
        /* Only page-locked memory is still read once its upload is queued. */
        status = weight->locked_by_owner ? upload_drain(&engine->uploads) : AIMDO_OK;
        if (status != AIMDO_OK) return status;
        weight->uploaded = false;
    }
    ram_share_leave(weight);
    return pagelock_release(weight);
}

static int change_source(aimdo_weight *weight, const aimdo_weight_spec *spec) {
    if (weight->closed) return fail_closed();
    if (spec->size != weight->host.size || home_bytes(spec) != weight->size)
        return fail(AIMDO_MISUSE, "the source has another size");
    if (!spec->writable && lease_will_write(weight))
        return fail(AIMDO_IN_USE, "the weight is being written to");
    int status = let_go_of_source(weight);
    if (status == AIMDO_OK) take_source(weight, spec);
    return status;
}

int aimdo_weight_change_source(aimdo_weight *weight, const aimdo_weight_spec *spec) {
    driver_scope scope = transfer_enter(weight->set->transfer);
    int status = change_source(weight, spec);
    transfer_leave(weight->set->transfer, scope);
    return status;
}

static int fill_source(const aimdo_weight *weight, const aimdo_weight_spec *spec) {
    if (ram_room_in_system(RAM_NEEDED) < (int64_t)spec->size)
        return fail(AIMDO_EXHAUSTED, "no RAM for a weight that is about to be written");
    int status = host_source_read(&weight->host, (void *)(uintptr_t)spec->source);
    return status || !weight->host.file ? status : file_check_unchanged(weight->host.file);
}

static int change_to_blank(aimdo_weight *weight, const aimdo_weight_spec *spec) {
    if (!spec->writable || spec->file || spec->derived_bytes || spec->size != weight->size ||
        weight->derived)
        return fail(AIMDO_MISUSE, "that source cannot be filled");
    /* First, since that is where an upload of the wrong bytes shows. */
    int status = weight->closed ? fail_closed() : let_go_of_source(weight);
    if (status != AIMDO_OK) return status;
    int64_t signature = vbar_pin_resident(weight->set->vbar, weight->offset, weight->size);
    bool is_home = signature && signature == weight->home.signature;
    status = is_home ? AIMDO_OK : fill_source(weight, spec);
    if (status == AIMDO_OK) take_source(weight, spec);
    if (is_home) {
        weight->dirty.host_is_blank = true;
        written_mark_dirty(weight);
    }
    if (signature) aimdo_vbar_unpin(weight->set->vbar, weight->offset, weight->size);
    return status;
}

int aimdo_weight_change_to_blank(aimdo_weight *weight, const aimdo_weight_spec *spec) {
    driver_scope scope = transfer_enter(weight->set->transfer);
    int status = change_to_blank(weight, spec);
    transfer_leave(weight->set->transfer, scope);
    return status;
}

static int invalidate(aimdo_weight *weight, uint64_t begin, uint64_t end) {
    end = least(end, weight->size);
    if (weight->closed || begin >= end) return AIMDO_OK;
    /* Before anything changes, or the next lease would upload over the only copy. */
    int status = written_bring_back(weight);
    if (status != AIMDO_OK) return status;
    if (weight->home.signature) weight->fences_due = weight->set->transfer->fences + 1;
    status = let_go_of_source(weight);
    if (weight->home.signature) weight->stale = (stale_parts){.signature = weight->home.signature};
    weight->home.signature = 0;
    stale_mark(&weight->stale, weight->size, begin, end);
    weight->streamed_before = weight->copy_is_current = false;
    return status;
}

int aimdo_weight_invalidate(aimdo_weight *weight, uint64_t begin, uint64_t end) {
    driver_scope scope = transfer_enter(weight->set->transfer);
    int status = invalidate(weight, begin, end);
    transfer_leave(weight->set->transfer, scope);
    return status;
}

/* ---- Dropping ---- */

int weight_close(aimdo_weight *weight) {
    /* Before anything changes, since RAM may have no room for it. */
    int status = written_bring_back(weight);
    if (status != AIMDO_OK) return status;
    weight->closed = true;
    if (weight->speculative) weight->set->speculative_bytes -= weight->host.size;
    weight->speculative = false;
    status = graphs_lose(weight, PLACE_HOME + PLACE_SOURCE + PLACE_LOCKED_COPY,
                         "a weight that it reads has been moved, replaced or restored");
    if (status == AIMDO_OK) status = let_go_of_source(weight);
    if (status == AIMDO_OK) status = locked_copy_release(weight);
    if (status == AIMDO_OK) weight->home.signature = weight->stale.signature = 0;
    return status;
}

int aimdo_weight_drop(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    driver_scope scope = transfer_enter(engine);
    int status = weight_close(weight);
    bool vacant = weight->vacant = status == AIMDO_OK && !lease_is_held(weight);
    weight->set->fences_due = engine->fences + 1;
    transfer_leave(engine, scope);
    return status == AIMDO_OK ? vacant : status;
}

static int trim(aimdo_weights *set) {
    if (set->closed) return 1;
    uint8_t *shape = calloc(set->vbar->page_count, 1);
    if (!shape) return fail(AIMDO_EXHAUSTED, "no host memory for a list of pages");
    for (uint64_t i = 0; i < set->count; i++) {
        const aimdo_weight *weight = set->weights[i];
        if (!weight->vacant) shape_add(set->vbar, shape, weight->offset, weight->size);
    }
    if (!set->vbar->fixed) upload_finish_queuing_all(&set->transfer->uploads);
    int result = vbar_reshape(set->vbar, shape);
    free(shape);
    return result;
}

int aimdo_weights_trim(aimdo_weights *set) {
    driver_scope scope = transfer_enter(set->transfer);
    int result = trim(set);
    transfer_leave(set->transfer, scope);
    return result;
}

/* ---- Adding ---- */

static bool append(aimdo_weights *set) {
    if (set->count == set->capacity) {
        uint64_t capacity = 2 * (set->capacity + 1);
        void *larger = realloc((void *)set->weights, capacity * sizeof(aimdo_weight *));
        if (!larger) return false;
        set->weights = (aimdo_weight **)larger;
        set->capacity = capacity;
    }
    aimdo_weight *weight = calloc(1, sizeof *weight);
    if (!weight) return false;
    weight->set = set;
    weight->index = set->count;
    set->weights[set->count++] = weight;
    return true;
}

int weight_register(aimdo_weights *set, uint64_t index, const aimdo_weight_spec *spec) {
    if (index >= MAX_WEIGHTS) return fail(AIMDO_MISUSE, "too many weights for one set");
    if (index > set->count || (index < set->count && !set->weights[index]->vacant))
        return fail(AIMDO_MISUSE, "that place in the set is not free");
    if (check_home(set->vbar, spec->offset, home_bytes(spec))) return AIMDO_MISUSE;
    if (index == set->count && !append(set))
        return fail(AIMDO_EXHAUSTED, "no host memory for a table of weights");
    aimdo_weight *weight = set->weights[index];
    take_source(weight, spec);
    weight->offset = spec->offset;
    weight->fences_due = set->fences_due;
    weight->last_use = weight->mispredictions = 0;
    weight->streamed_before = spec->used_before != 0;
    weight->embedding = spec->embedding != 0;
    weight->on_demand = spec->on_demand != 0;
    weight->opens_call = weight->resent = weight->vacant = false;
    weight->closed = true;
    return AIMDO_OK;
}

static int put(aimdo_weights *set, uint64_t index, const aimdo_weight_spec *spec) {
    int status = set->closed ? fail_closed() : weight_register(set, index, spec);
    if (status != AIMDO_OK) return status;
    int result = vbar_is_contiguous(set->vbar, spec->offset, home_bytes(spec)) ? 1 : trim(set);
    set->weights[index]->closed = set->weights[index]->vacant = result != 1;
    return result;
}

int aimdo_weights_put(aimdo_weights *set, uint64_t index, const aimdo_weight_spec *spec) {
    driver_scope scope = transfer_enter(set->transfer);
    int result = put(set, index, spec);
    transfer_leave(set->transfer, scope);
    return result;
}
