#include "transfer/map_ahead.h"

#include "residency/fault.h"
#include "residency/map_wait.h"
#include "residency/page.h"
#include "transfer/weight.h"

bool map_would_wait(const aimdo_weight *weight) {
    return driver.maps_would_wait && !weight->closed &&
           vbar_fault_would_wait(weight->set->vbar, weight->offset, weight->size);
}

static bool bring_in(const aimdo_weight *weight) {
    return weight->closed ||
           vbar_bring_in_if_spare(weight->set->vbar, weight->offset, weight->size);
}

/* The rest are those that preloading would send. */
static void map_set(const aimdo_weight *first) {
    const aimdo_weights *set = first->set;
    aimdo_device *device = set->transfer->device;
    driver_scope scope = device_begin_resize(device);
    bool goes_on = bring_in(first);
    for (uint64_t i = 0; i < set->count && goes_on; i++)
        goes_on = set->weights[i]->on_demand || bring_in(set->weights[i]);
    pages_publish(set->vbar, 0, set->vbar->page_count);
    device_end_resize(device, scope);
}

static driver_scope wait_unlocked(transfer *engine, driver_scope scope) {
    transfer_leave(engine, scope);
    aimdo_device *device = engine->device;
    device_end_resize(device, map_wait(device, device_begin_resize(device)));
    return transfer_enter(engine);
}

driver_scope map_ahead(aimdo_weight *weight, driver_scope scope) {
    if (!map_would_wait(weight)) return scope;
    scope = wait_unlocked(weight->set->transfer, scope);
    if (!weight->closed) map_set(weight);
    return scope;
}
