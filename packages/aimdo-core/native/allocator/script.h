/* Every sequence of allocations and frees that a planner's scopes have been seen to make.
 *
 * It is a tree, in which a step is followed by one of its branches. An inner scope hangs off the
 * step at which it was entered, and is not a step of its parent's: so it may run any number of
 * times. */
#ifndef AIMDO_SCRIPT_H
#define AIMDO_SCRIPT_H

#include <stdbool.h>
#include <stdint.h>

/* Where a pass begins. No step leads to it, so as a link it means "none". */
#define SCRIPT_START 0U

typedef enum arena_kind { ARENA_EAGER, ARENA_CAPTURED, ARENA_COUNT } arena_kind;

/* The key is a size; the step that allocated; a name; and nothing. */
typedef enum step_kind { STEP_ALLOCATE, STEP_FREE, STEP_SCOPE, STEP_END } step_kind;

typedef struct step {
    uint64_t key;
    uint64_t addresses[ARENA_COUNT]; /* that an allocation was first given, or 0 */
    uint32_t first_branch, next_branch;
    step_kind kind;
    bool passed; /* a scope has gone on from here */
} step;

typedef struct script {
    step *steps;
    uint32_t count, capacity;
} script;

/* Makes sure that one step can be added. */
bool script_reserve_step(script *self);
uint32_t script_find(const script *self, uint32_t from, step_kind kind, uint64_t key);
/* Finds or adds the step. Sets `*broke` if it is new where others were known. */
uint32_t script_follow(script *self, uint32_t from, step_kind kind, uint64_t key, bool *broke);
/* Between passes. A loop that never repeats itself must not fill the host's memory. */
void script_forget_if_long(script *self);

#endif
