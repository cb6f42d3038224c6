#include "allocator/script.h"

#include <stdlib.h>

#define FIRST_CAPACITY 256U
#define LONG_SCRIPT (1U << 20U)
#define MAX_CAPACITY (1U << 23U)

bool script_reserve_step(script *self) {
    if (self->count < self->capacity) return true;
    uint32_t capacity = self->capacity ? 2 * self->capacity : FIRST_CAPACITY;
    step *larger =
        capacity <= MAX_CAPACITY ? realloc(self->steps, capacity * sizeof *larger) : NULL;
    if (!larger) return false;
    self->steps = larger;
    self->capacity = capacity;
    if (!self->count) self->steps[self->count++] = (step){0};
    return true;
}

uint32_t script_find(const script *self, uint32_t from, step_kind kind, uint64_t key) {
    uint32_t at = self->steps[from].first_branch;
    while (at && (self->steps[at].kind != kind || self->steps[at].key != key))
        at = self->steps[at].next_branch;
    return at;
}

uint32_t script_follow(script *self, uint32_t from, step_kind kind, uint64_t key, bool *broke) {
    step *origin = &self->steps[from];
    uint32_t at = script_find(self, from, kind, key);
    if (!at) {
        *broke = origin->passed;
        at = self->count++;
        self->steps[at] = (step){.key = key, .next_branch = origin->first_branch, .kind = kind};
        origin->first_branch = at;
    }
    if (kind != STEP_SCOPE) origin->passed = true;
    return at;
}

void script_forget_if_long(script *self) {
    if (self->count < LONG_SCRIPT) return;
    self->steps[SCRIPT_START] = (step){0};
    self->count = 1;
}
