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

int sim_begin(const char *call) {
    os_lock(&sim_lock);
    sim.call_count++;
    if (!sim_is_entered()) sim_violation();
    if (!failure.count || (failure.call[0] && strcmp(failure.call, call) != 0)) return DRIVER_OK;
    if (failure.skipped) {
        failure.skipped--;
        return DRIVER_OK;
    }
    failure.count--;
    sim.injected_failures++;
    return sim_end(failure.code);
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

void aimdo_sim_describe(aimdo_sim_info *info) {
    os_lock(&sim_lock);
    *info = sim;
    os_unlock(&sim_lock);
}

int aimdo_sim_allocate_unseen(uint64_t bytes) {
    os_lock(&sim_lock);
    if (bytes > sim.capacity_bytes - sim.used_bytes) return sim_end(DRIVER_OUT_OF_MEMORY);
    sim.used_bytes += bytes;
    return sim_end(DRIVER_OK);
}

void aimdo_sim_free(uint64_t bytes) {
    os_lock(&sim_lock);
    sim.used_bytes -= bytes;
    os_unlock(&sim_lock);
}
