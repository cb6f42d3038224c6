/* The life of a set of weights. Using them is in lease.c, and changing one in changes.c. */
#include <stdlib.h>

#include "device/hazard.h"
#include "residency/fault.h"
#include "residency/vbar.h"
#include "transfer/changes.h"
#include "transfer/graph_reads.h"
#include "transfer/lease_table.h"
#include "transfer/locked_copy.h"
#include "transfer/transfer.h"
#include "transfer/unlocking.h"
#include "transfer/written.h"

static void free_set(aimdo_weights *set) {
    for (uint64_t i = 0; i < set->count; i++) free(set->weights[i]);
    free((void *)set->weights);
    free(set);
}

int aimdo_weights_create(aimdo_vbar *vbar, const aimdo_weight_spec *specs, uint64_t count,
                         aimdo_weights **created) {
    aimdo_weights *set = calloc(1, sizeof *set);
    if (!set) return fail(AIMDO_EXHAUSTED, "no host memory for a table of weights");
    transfer *engine = set->transfer = vbar->device->transfer;
    set->vbar = vbar;
    for (uint64_t i = 0; i < count; i++) {
        int status = weight_register(set, i, &specs[i]);
        if (status == AIMDO_OK) continue;
        free_set(set);
        return status;
    }
    for (uint64_t i = 0; i < set->count; i++) {
        vbar_allow_moving(vbar, specs[i].offset, set->weights[i]->size);
        set->weights[i]->closed = false;
    }
    os_lock(&engine->lock);
    set->next = engine->sets;
    engine->sets = set;
    os_unlock(&engine->lock);
    *created = set;
    return AIMDO_OK;
}

aimdo_weight *aimdo_weights_at(aimdo_weights *set, uint64_t index) {
    os_lock(&set->transfer->lock);
    aimdo_weight *weight = index < set->count ? set->weights[index] : NULL;
    os_unlock(&set->transfer->lock);
    return weight;
}

static int bring_all_back(aimdo_weights *set) {
    int status = AIMDO_OK;
    for (uint64_t i = 0; i < set->count && status == AIMDO_OK; i++)
        status = written_bring_back(set->weights[i]);
    return status;
}

int aimdo_weights_bring_back(aimdo_weights *set) {
    driver_scope scope = transfer_enter(set->transfer);
    int status = bring_all_back(set);
    transfer_leave(set->transfer, scope);
    return status;
}

static int move(aimdo_weights *set, const uint64_t *offsets) {
    if (set->closed || set->lease_count) return 0;
    if (hazard_revoke_over(set->vbar->address, set->vbar->size)) return 0;
    if (!set->vbar->fixed) return fail(AIMDO_MISUSE, "weights cannot move without virtual memory");
    for (uint64_t i = 0; i < set->count; i++) {
        if (check_home(set->vbar, offsets[i], set->weights[i]->size)) return AIMDO_MISUSE;
    }
    /* Queued kernels still read the homes, and the next upload would overwrite them. */
    upload_finish_queuing_all(&set->transfer->uploads);
    int status = transfer_fence(set->transfer);
    transfer_restart_prefetch(set->transfer);
    if (status == AIMDO_OK) status = bring_all_back(set);
    for (uint64_t i = 0; i < set->count && status == AIMDO_OK; i++)
        status = graphs_lose(set->weights[i], PLACE_HOME, WHY_MOVED);
    if (status != AIMDO_OK) return status;
    for (uint64_t i = 0; i < set->count; i++) {
        aimdo_weight *weight = set->weights[i];
        if (weight->offset != offsets[i]) weight->home.signature = weight->stale.signature = 0;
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

uint64_t aimdo_weights_list_resident(aimdo_weights *set, uint8_t *resident) {
    uint64_t bytes = 0;
    os_lock(&set->transfer->lock);
    for (uint64_t i = 0; i < set->count; i++) {
        bool intact = weight_is_resident(set->weights[i]);
        if (intact) bytes += set->weights[i]->size;
        if (resident) resident[i] = intact;
    }
    os_unlock(&set->transfer->lock);
    return bytes;
}

int aimdo_weights_settle(aimdo_weights *set) {
    driver_scope scope = transfer_enter(set->transfer);
    int status = unlock_unneeded(set);
    transfer_leave(set->transfer, scope);
    return status;
}

static int close_set(aimdo_weights *set) {
    transfer *engine = set->transfer;
    if (set->closed) return AIMDO_OK;
    int status = upload_drain(&engine->uploads);
    if (status == AIMDO_OK) status = bring_all_back(set);
    if (status == AIMDO_OK) status = vbar_retire(set->vbar);
    for (uint64_t i = 0; i < set->count && status == AIMDO_OK; i++)
        status = weight_close(set->weights[i]);
    if (status != AIMDO_OK) return status;

    for (uint64_t i = 0; i < set->count; i++) {
        if (set->weights[i]->home.ready) driver.destroy_event(set->weights[i]->home.ready);
        if (set->weights[i]->downloaded) driver.destroy_event(set->weights[i]->downloaded);
    }
    stall_close_account(&engine->stalls, &set->stalls);
    if (set->pass_began) driver.destroy_event(set->pass_began);
    forecast_forget(&engine->forecast);
    transfer_restart_prefetch(engine);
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
    for (uint64_t i = 0; i < set->count; i++) aimdo_weight_discard(set->weights[i]);
    int status = aimdo_weights_close(set);
    if (status != AIMDO_OK) return status;
    lease_abandon_set(set); /* those behind raw pointers may remain */
    driver_scope scope = transfer_enter(set->transfer);
    for (uint64_t i = 0; i < set->count && status == AIMDO_OK; i++)
        status = locked_copy_release(set->weights[i]);
    transfer_leave(set->transfer, scope);
    if (status == AIMDO_OK) free_set(set);
    return status;
}
