/* The simulator's lock, its capacity and its injected failures. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "sim.h"

os_mutex sim_lock;
aimdo_sim_info sim;

static struct {
    char call[32];
    uint64_t skipped, count;
    int code;
} failure;

_Thread_local unsigned sim_card;
_Thread_local bool sim_entered, sim_calls_for_torch;
static _Atomic uint64_t own_counts[2];
static _Atomic uint64_t *used_bytes[2] = {&own_counts[0], &own_counts[1]};

static uint64_t capacity_of(unsigned card) {
    return card ? sim.second_capacity_bytes : sim.capacity_bytes;
}

uint64_t sim_free_bytes(unsigned card) { return capacity_of(card) - *used_bytes[card]; }

bool sim_take(unsigned card, uint64_t bytes) {
    for (uint64_t used = *used_bytes[card]; bytes <= capacity_of(card) - used;) {
        if (atomic_compare_exchange_weak(used_bytes[card], &used, used + bytes)) return true;
    }
    return false;
}

void sim_give(unsigned card, uint64_t bytes) {
    if (atomic_fetch_sub(used_bytes[card], bytes) < bytes) sim_violation();
}

static int next_failure(void) {
    if (!failure.count || sim_calls_for_torch) return DRIVER_OK;
    if (failure.skipped) {
        failure.skipped--;
        return DRIVER_OK;
    }
    failure.count--;
    sim.injected_failures++;
    return failure.code;
}

int sim_failure_of(const char *name) {
    return strcmp(failure.call, name) == 0 ? next_failure() : DRIVER_OK;
}

int sim_begin(const char *call) {
    os_lock(&sim_lock);
    sim.call_count++;
    sim.second_call_count += sim_card;
    if (!sim_entered) sim_violation();
    int code = failure.call[0] ? sim_failure_of(call) : next_failure();
    return code ? sim_end(code) : DRIVER_OK;
}

int sim_end(int code) {
    os_unlock(&sim_lock);
    return code;
}

int sim_violation(void) {
    sim.violations++;
    return SIM_INVALID_VALUE;
}

#define TOKEN_MARK (1ULL << 63U)
#define TOKEN_SIZE_BITS 40U

uint64_t sim_token_for(uint64_t size) {
    static atomic_uint_fast64_t serial;
    return TOKEN_MARK | (++serial << TOKEN_SIZE_BITS) | size;
}

uint64_t sim_size_of_token(uint64_t address) {
    return address & TOKEN_MARK ? address % (1ULL << TOKEN_SIZE_BITS) : 0;
}

void aimdo_sim_fail(const char *call, uint64_t skipped, uint64_t count, int code) {
    os_lock(&sim_lock);
    (void)snprintf(failure.call, sizeof failure.call, "%s", call);
    failure.skipped = skipped;
    failure.count = count;
    failure.code = code;
    os_unlock(&sim_lock);
}

void aimdo_sim_set_capacity(uint64_t bytes) {
    os_lock(&sim_lock);
    sim.capacity_bytes = bytes;
    os_unlock(&sim_lock);
}

void aimdo_sim_limit_locks(uint64_t bytes) {
    os_lock(&sim_lock);
    sim.lock_limit_bytes = bytes;
    os_unlock(&sim_lock);
}

void aimdo_sim_add_second_card(uint64_t bytes) {
    os_lock(&sim_lock);
    sim.second_capacity_bytes = bytes;
    os_unlock(&sim_lock);
}

void aimdo_sim_share(const char *name) {
    _Atomic uint64_t *shared = os_share_memory(name, sizeof *shared);
    if (shared) used_bytes[0] = shared;
}

void aimdo_sim_describe(aimdo_sim_info *info) {
    os_lock(&sim_lock);
    *info = sim;
    info->used_bytes = *used_bytes[0];
    info->second_used_bytes = *used_bytes[1];
    os_unlock(&sim_lock);
}

static _Atomic uint64_t refusal_ns;

void aimdo_sim_delay_refusals(uint64_t delay_ns) { refusal_ns = delay_ns; }

int aimdo_sim_allocate_unseen(uint64_t bytes) {
    os_lock(&sim_lock);
    int code = sim_end(sim_take(0, bytes) ? DRIVER_OK : DRIVER_OUT_OF_MEMORY);
    if (code != DRIVER_OK && refusal_ns) os_sleep_ns(refusal_ns);
    return code;
}

void aimdo_sim_free(uint64_t bytes) {
    os_lock(&sim_lock);
    sim_give(0, bytes);
    os_unlock(&sim_lock);
}
