#include "device/hazard.h"

#include <stdatomic.h>

#include "base/os.h"

static _Atomic uint64_t words[AIMDO_HAZARD_WORDS] = {[AIMDO_HAZARD_EPOCH] = 1};
static os_mutex lock;
static bool tickets_are_out;

void *aimdo_hazard_words(void) { return (void *)words; }

uint64_t hazard_issue_ticket(void) {
    os_lock(&lock);
    tickets_are_out = tickets_are_out || os_can_fence_all_threads();
    uint64_t ticket = tickets_are_out ? atomic_load(&words[AIMDO_HAZARD_EPOCH]) : 0;
    os_unlock(&lock);
    return ticket;
}

void aimdo_hazard_revoke(void) {
    os_lock(&lock);
    atomic_fetch_add(&words[AIMDO_HAZARD_EPOCH], 1);
    if (tickets_are_out) os_fence_all_threads();
    tickets_are_out = false;
    os_unlock(&lock);
}

bool hazard_revoke_over(uint64_t address, uint64_t size) {
    aimdo_hazard_revoke();
    return address < atomic_load(&words[AIMDO_HAZARD_END]) &&
           atomic_load(&words[AIMDO_HAZARD_BEGIN]) < address + size;
}

bool hazard_is_held(void) { return atomic_load(&words[AIMDO_HAZARD_END]) != 0; }
