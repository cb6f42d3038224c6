#include "transfer/stall.h"

#include <stddef.h>

#include "base/driver.h"
#include "base/status.h"

#define NS_PER_MS 1e6

void stall_add(stall_meter *meter, stall_account *account, uint64_t ns) {
    meter->total_ns += ns;
    if (account) account->stall_ns += ns;
}

static void charge(stall_meter *meter, const stall_probe *probe, uint64_t ns) {
    stall_account *account = probe->account;
    if (!probe->is_pass) {
        stall_add(meter, account, ns);
    } else if (account) {
        account->last_pass = probe->pass;
        account->last_pass.duration_ns = ns;
        account->last_pass.stall_ns = least(ns, account->stall_ns - account->stall_ns_at_last_pass);
        account->stall_ns_at_last_pass = account->stall_ns;
    }
}

void stall_collect(stall_meter *meter) {
    for (; meter->read < meter->begun; meter->read++) {
        const stall_probe *probe = &meter->probes[meter->read % STALL_PROBES];
        if (driver.query_event(probe->after) == DRIVER_NOT_READY) return;
        float ms = 0;
        if (driver.elapsed_ms(&ms, probe->before, probe->after) == DRIVER_OK && ms > 0)
            charge(meter, probe, (uint64_t)(ms * NS_PER_MS));
    }
}

bool stall_mark(void **event, void *stream) {
    if (!*event && driver.create_event(EVENT_TIMED, event) != DRIVER_OK) return false;
    return driver.record_event(*event, stream) == DRIVER_OK;
}

static stall_probe *next_probe(stall_meter *meter, bool is_pass) {
    stall_collect(meter);
    if (meter->begun - meter->read == STALL_PROBES) return NULL;
    stall_probe *probe = &meter->probes[meter->begun % STALL_PROBES];
    probe->is_pass = is_pass;
    return probe;
}

stall_probe *stall_begin(stall_meter *meter, void *stream) {
    stall_probe *probe = next_probe(meter, false);
    return probe && stall_mark(&probe->before, stream) ? probe : NULL;
}

void stall_end(stall_meter *meter, stall_probe *probe, void *stream, stall_account *account) {
    if (!probe || !stall_mark(&probe->after, stream)) return;
    probe->account = account;
    meter->begun++;
}

void stall_end_pass(stall_meter *meter, void **began, void *stream, stall_account *account,
                    aimdo_pass pass) {
    stall_probe *probe = next_probe(meter, true);
    if (!probe) return;
    void *spare = probe->before;
    probe->before = *began;
    *began = spare;
    probe->pass = pass;
    stall_end(meter, probe, stream, account);
}

void stall_close_account(stall_meter *meter, const stall_account *account) {
    stall_collect(meter);
    for (unsigned i = 0; i < STALL_PROBES; i++) {
        if (meter->probes[i].account == account) meter->probes[i].account = NULL;
    }
}
