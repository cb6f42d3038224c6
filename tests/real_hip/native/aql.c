/* The packets of a compute queue. */
#include "stand_in.h"

#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>

#define DEPENDENCY_COUNT 5

typedef union packet {
    _Atomic uint16_t header;
    hsa_kernel_dispatch_packet_t dispatch;
    hsa_barrier_and_packet_t barrier; /* every kind has its completion signal where this does */
    hsa_amd_barrier_value_packet_t vendor;
} packet;

static amd_signal_t *signal_of(hsa_signal_t signal) { return (amd_signal_t *)signal.handle; }

static bool barrier_is_open(const hsa_barrier_and_packet_t *barrier, bool needs_all) {
    unsigned given = 0;
    unsigned done = 0;
    for (unsigned i = 0; i < DEPENDENCY_COUNT; i++) {
        const amd_signal_t *signal = signal_of(barrier->dep_signal[i]);
        given += signal != NULL;
        done += signal && signal->value == 0;
    }
    return done == given || (done && !needs_all);
}

static bool value_is_reached(const hsa_amd_barrier_value_packet_t *barrier) {
    if (!barrier->signal.handle) return true;
    int64_t value = signal_of(barrier->signal)->value & barrier->mask;
    const bool outcomes[] = {
        [HSA_SIGNAL_CONDITION_EQ] = value == barrier->value,
        [HSA_SIGNAL_CONDITION_NE] = value != barrier->value,
        [HSA_SIGNAL_CONDITION_LT] = value < barrier->value,
        [HSA_SIGNAL_CONDITION_GTE] = value >= barrier->value,
    };
    return outcomes[barrier->cond];
}

static bool perform(const packet *next) {
    unsigned type = next->header & 0xFFU;
    switch (type) {
    case HSA_PACKET_TYPE_INVALID: /* it is still being written */
        return false;
    case HSA_PACKET_TYPE_KERNEL_DISPATCH:
        return blit_kernel_run(next->dispatch.kernel_object,
                               (uintptr_t)next->dispatch.kernarg_address);
    case HSA_PACKET_TYPE_BARRIER_AND:
    case HSA_PACKET_TYPE_BARRIER_OR:
        return barrier_is_open(&next->barrier, type == HSA_PACKET_TYPE_BARRIER_AND);
    case HSA_PACKET_TYPE_VENDOR_SPECIFIC: /* the others flush caches */
        return next->vendor.header.AmdFormat != HSA_AMD_PACKET_TYPE_BARRIER_VALUE ||
               value_is_reached(&next->vendor);
    default:
        gpu_fault("an AQL packet of type %u", type);
    }
}

bool aql_step(queue *self) {
    packet *next = (packet *)(self->ring + (*self->read * sizeof *next % self->size));
    uint64_t began_ns = now_ns();
    if (!perform(next)) return false;
    amd_signal_t *completion = signal_of(next->barrier.completion_signal);
    next->header = HSA_PACKET_TYPE_INVALID;
    ++*self->read;
    if (!completion) return true;
    completion->start_ts = began_ns / NS_PER_TICK;
    completion->end_ts = now_ns() / NS_PER_TICK;
    __atomic_fetch_sub(&completion->value, 1, __ATOMIC_SEQ_CST);
    return true;
}
