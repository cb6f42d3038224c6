/* Homes that the caller fills, with what it computes from the stored bytes. */
#include "residency/fault.h"
#include "transfer/home.h"

/* Pinned pages keep their signature, wherever the watermark is. */
static int64_t signature_if_pinned(const aimdo_weight *weight) {
    int64_t signature = vbar_pin_resident(weight->set->vbar, weight->offset, weight->size);
    if (signature) home_unpin(weight);
    return signature;
}

int aimdo_weight_needs_deriving(aimdo_weight *weight) {
    driver_scope scope = transfer_enter(weight->set->transfer);
    bool needed = signature_if_pinned(weight) != weight->home.signature;
    transfer_leave(weight->set->transfer, scope);
    return needed;
}

static int mark_derived(aimdo_weight *weight, void *stream) {
    device_copy *home = &weight->home;
    if (!weight->derived || weight->closed) return AIMDO_OK;
    int code = DRIVER_OK;
    if (!home->ready) RETRY(code, driver.create_event(EVENT_ORDERS_STREAMS, &home->ready));
    if (code == DRIVER_OK) RETRY(code, driver.record_event(home->ready, stream));
    if (code != DRIVER_OK) return check_driver(code, "order the uses of a derived weight");
    home->signature = signature_if_pinned(weight);
    home->in_flight = true;
    weight->stale.signature = 0;
    return AIMDO_OK;
}

int aimdo_weight_mark_derived(aimdo_weight *weight, void *stream) {
    driver_scope scope = transfer_enter(weight->set->transfer);
    int status = mark_derived(weight, stream);
    transfer_leave(weight->set->transfer, scope);
    return status;
}

int aimdo_weight_derive_anew(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    driver_scope scope = transfer_enter(engine);
    if (weight->derived && !weight->closed && weight->home.signature) {
        aimdo_hazard_revoke();
        weight->fences_due = engine->fences + 1;
        weight->home.signature = 0;
    }
    transfer_leave(engine, scope);
    return AIMDO_OK;
}

aimdo_weight *aimdo_graph_next_underived(aimdo_graph *graph) {
    aimdo_weight *found = NULL;
    os_lock(&graph->transfer->lock);
    for (uint64_t i = 0; i < graph->count && !found; i++) {
        const graph_read *read = &graph->reads[i];
        if (read->signature > 0 && read->signature != read->weight->home.signature)
            found = read->weight;
    }
    os_unlock(&graph->transfer->lock);
    return found;
}
