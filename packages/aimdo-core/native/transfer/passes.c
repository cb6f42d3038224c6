/* Times a set's passes, so that it can be said what limits them. */
#include "transfer/transfer.h"

static aimdo_pass running_totals(const aimdo_weights *set) {
    const uploader *uploads = &set->transfer->uploads;
    return (aimdo_pass){.uploaded_bytes = set->uploaded_bytes,
                        .reading_ns = uploads->reading_ns,
                        .staging_wait_ns = uploads->staging_wait_ns};
}

void aimdo_weights_begin_pass(aimdo_weights *set, void *stream) {
    driver_scope scope = transfer_enter(set->transfer);
    set->at_start = running_totals(set);
    set->timing =
        !set->closed && !driver.is_capturing(stream) && stall_mark(&set->pass_began, stream);
    transfer_leave(set->transfer, scope);
}

void aimdo_weights_end_pass(aimdo_weights *set, void *stream) {
    driver_scope scope = transfer_enter(set->transfer);
    aimdo_pass pass = running_totals(set);
    pass.uploaded_bytes -= set->at_start.uploaded_bytes;
    pass.reading_ns -= set->at_start.reading_ns;
    pass.staging_wait_ns -= set->at_start.staging_wait_ns;
    if (set->timing && !set->closed && !driver.is_capturing(stream))
        stall_end_pass(&set->transfer->stalls, &set->pass_began, stream, &set->stalls, pass);
    set->timing = false;
    transfer_leave(set->transfer, scope);
}

void aimdo_weights_describe_pass(aimdo_weights *set, aimdo_pass *pass) {
    driver_scope scope = transfer_enter(set->transfer);
    stall_collect(&set->transfer->stalls);
    *pass = set->stalls.last_pass;
    transfer_leave(set->transfer, scope);
}
