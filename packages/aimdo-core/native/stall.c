#include "stall.h"

#include <stddef.h>

#include "driver.h"

#define NS_PER_MS 1e6

void stall_collect(stall_meter *meter) {
    for (; meter->read < meter->begun; meter->read++) {
        const stall_probe *probe = &meter->probes[meter->read % STALL_PROBES];
        if (driver.query_event(probe->after) == DRIVER_NOT_READY) return;
        float ms = 0;
        if (driver.elapsed_ms(&ms, probe->before, probe->after) != DRIVER_OK || ms <= 0) continue;
        uint64_t ns = (uint64_t)(ms * NS_PER_MS);
        meter->total_ns += ns;
        if (probe->account_ns) *probe->account_ns += ns;
    }
}

stall_probe *stall_begin(stall_meter *meter, void *stream) {
    stall_collect(meter);
    if (meter->begun - meter->read == STALL_PROBES) return NULL;
    stall_probe *probe = &meter->probes[meter->begun % STALL_PROBES];
    if (!probe->before && driver.create_event(EVENT_TIMED, &probe->before)) return NULL;
    if (!probe->after && driver.create_event(EVENT_TIMED, &probe->after)) return NULL;
    return driver.record_event(probe->before, stream) == DRIVER_OK ? probe : NULL;
}

void stall_end(stall_meter *meter, stall_probe *probe, void *stream, uint64_t *account_ns) {
    if (!probe || driver.record_event(probe->after, stream) != DRIVER_OK) return;
    probe->account_ns = account_ns;
    meter->begun++;
}

void stall_close_account(stall_meter *meter, const uint64_t *account_ns) {
    stall_collect(meter);
    for (unsigned i = 0; i < STALL_PROBES; i++) {
        if (meter->probes[i].account_ns == account_ns) meter->probes[i].account_ns = NULL;
    }
}
