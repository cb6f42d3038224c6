#include "residency/poll.h"

#include "residency/evict.h"
#include "residency/measure.h"
#include "residency/pageout.h"

int poll_device(aimdo_device *device, aimdo_cause cause) {
    driver_scope scope = device_begin_resize(device);
    int status = measure_budget(device);
    bool claimed = cause == AIMDO_CAUSE_UNSEEN && device->budget.claimed_bytes;
    device->cause = claimed ? AIMDO_CAUSE_NEIGHBOUR : cause;
    evict_to_budget(device, 0);
    device_end_resize(device, scope);
    pageout_prompt(device);
    return status;
}

int aimdo_device_poll(aimdo_device *device) { return poll_device(device, AIMDO_CAUSE_UNSEEN); }
