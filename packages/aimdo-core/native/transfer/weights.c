/* The life of a set of weights. Using them is in lease.c. */
#include <stdlib.h>

#include "residency/fault.h"
#include "residency/vbar.h"
#include "transfer/lease.h"
#include "transfer/pagelock.h"
#include "transfer/transfer.h"

#define MAX_WEIGHTS (1U << 24U)

static int check_home(const aimdo_vbar *vbar, uint64_t offset, uint64_t size) {
    if (size && offset <= vbar->size && size <= vbar->size - offset) return AIMDO_OK;
    return fail(AIMDO_MISUSE, "a weight lies outside its VBAR");
}

static host_source source_of(const aimdo_weight_spec *spec) {
    if (spec->file) return (host_source){NULL, spec->size, spec->file, spec->source, false};
    return (host_source){(const char *)(uintptr_t)spec->source, spec->size, NULL, 0, false};
}

int aimdo_weights_create(aimdo_vbar *vbar, const aimdo_weight_spec *specs, uint64_t count,
                         aimdo_weights **created) {
    if (count > MAX_WEIGHTS) return fail(AIMDO_MISUSE, "too many weights for one set");
    for (const aimdo_weight_spec *spec = specs; spec < specs + count; spec++) {
        if (check_home(vbar, spec->offset, spec->size)) return AIMDO_MISUSE;
    }
    aimdo_weights *set = calloc(1, sizeof *set + (count * sizeof(aimdo_weight)));
    if (!set) return fail(AIMDO_EXHAUSTED, "no host memory for a table of weights");
    transfer *engine = set->transfer = vbar->device->transfer;
    set->vbar = vbar;
    set->count = count;
    for (uint64_t i = 0; i < count; i++) {
        host_source host = source_of(&specs[i]);
        vbar_allow_moving(vbar, specs[i].offset, host.size);
        set->weights[i] = (aimdo_weight){
            .set = set,
            .host = host,
            .locked = {host.address, specs[i].page_locked ? host.size : 0, NULL},
            .offset = specs[i].offset,
            .locked_by_owner = specs[i].page_locked != 0,
            .streamed_before = specs[i].used_before != 0,
            .looked_up = specs[i].looked_up != 0,
        };
    }
    os_lock(&engine->lock);
    set->next = engine->sets;
    engine->sets = set;
    os_unlock(&engine->lock);
    *created = set;
    return AIMDO_OK;
}

aimdo_weight *aimdo_weights_at(aimdo_weights *set, uint64_t index) {
    return index < set->count ? &set->weights[index] : NULL;
}

/* Queued kernels still read the homes, and the next upload would overwrite them. */
static int finish_all_use(transfer *engine) {
    upload_finish_queuing_all(&engine->uploads);
    driver_scope resizing = device_begin_resize(engine->device);
    int status = device_fence();
    device_end_resize(engine->device, resizing);
    transfer_rethink(engine);
    return status;
}

static int move(aimdo_weights *set, const uint64_t *offsets) {
    if (set->closed || set->lease_count) return 0;
    if (!set->vbar->fixed) return fail(AIMDO_MISUSE, "weights cannot move without virtual memory");
    for (uint64_t i = 0; i < set->count; i++) {
        if (check_home(set->vbar, offsets[i], set->weights[i].host.size)) return AIMDO_MISUSE;
    }
    int status = finish_all_use(set->transfer);
    if (status != AIMDO_OK) return status;
    for (uint64_t i = 0; i < set->count; i++) {
        aimdo_weight *weight = &set->weights[i];
        if (weight->offset != offsets[i]) weight->home.signature = 0;
        weight->offset = offsets[i];
    }
    return 1;
}

int aimdo_weights_move(aimdo_weights *set, const uint64_t *offsets) {
    driver_scope scope = transfer_enter(set->transfer);
    int result = move(set, offsets);
    transfer_leave(set->transfer, scope);
    return result;
}

static bool is_resident(const aimdo_weight *weight) {
    return vbar_peek(weight->set->vbar, weight->offset, weight->host.size,
                     weight->home.signature) == RANGE_INTACT;
}

uint64_t aimdo_weights_list_resident(aimdo_weights *set, uint8_t *resident) {
    uint64_t bytes = 0;
    os_lock(&set->transfer->lock);
    for (uint64_t i = 0; i < set->count; i++) {
        bool intact = is_resident(&set->weights[i]);
        if (intact) bytes += set->weights[i].host.size;
        if (resident) resident[i] = intact;
    }
    os_unlock(&set->transfer->lock);
    return bytes;
}

int aimdo_weights_settle(aimdo_weights *set) {
    int status = AIMDO_OK;
    driver_scope scope = transfer_enter(set->transfer);
    for (uint64_t i = 0; i < set->count && set->locked_bytes && status == AIMDO_OK; i++) {
        aimdo_weight *weight = &set->weights[i];
        if (weight->locked.size && is_resident(weight)) status = pagelock_release(weight);
    }
    transfer_leave(set->transfer, scope);
    return status;
}

/* Nothing is uploading. */
static int forget_copies(aimdo_weight *weight) {
    weight->home.signature = 0;
    weight->uploaded = weight->streamed_before = false;
    ring_forget(&weight->set->transfer->ring, weight);
    return pagelock_release(weight);
}

int aimdo_weight_invalidate(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    int status = AIMDO_OK;
    driver_scope scope = transfer_enter(engine);
    if (weight->uploaded) {
        status = finish_all_use(engine);
        if (status == AIMDO_OK) status = forget_copies(weight);
    }
    transfer_leave(engine, scope);
    return status;
}

static int close_set(aimdo_weights *set) {
    transfer *engine = set->transfer;
    if (set->closed) return AIMDO_OK;
    int status = upload_drain(&engine->uploads);
    if (status == AIMDO_OK) status = vbar_retire(set->vbar);
    for (uint64_t i = 0; i < set->count && status == AIMDO_OK; i++)
        status = forget_copies(&set->weights[i]);
    if (status != AIMDO_OK) return status;

    for (uint64_t i = 0; i < set->count; i++) {
        if (set->weights[i].home.ready) driver.destroy_event(set->weights[i].home.ready);
    }
    stall_close_account(&engine->stalls, &set->stalls);
    if (set->pass_began) driver.destroy_event(set->pass_began);
    forecast_forget(&engine->forecast);
    transfer_rethink(engine);
    aimdo_weights **link = &engine->sets;
    while (*link != set) link = &(*link)->next;
    *link = set->next;
    set->closed = true;
    return AIMDO_OK;
}

int aimdo_weights_close(aimdo_weights *set) {
    driver_scope scope = transfer_enter(set->transfer);
    int status = close_set(set);
    transfer_leave(set->transfer, scope);
    return status;
}

int aimdo_weights_destroy(aimdo_weights *set) {
    int status = aimdo_weights_close(set);
    if (status != AIMDO_OK) return status;
    lease_abandon_set(set); /* those behind raw pointers may remain */
    free(set);
    return AIMDO_OK;
}
