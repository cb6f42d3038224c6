/* Guesses which weights come next, on a whole device: what followed last time.
 *
 * It needs no call boundaries, so it runs on into the next call and from one model to another.
 * A weight that has no past is taken to be followed by the rest of its set, in order. */
#ifndef AIMDO_FORECAST_H
#define AIMDO_FORECAST_H

#include <stdbool.h>

#include "aimdo.h"

#define FORECAST_LOG_LENGTH 32768U
#define FORECAST_PAIR_BITS 14U

/* Uses are numbered from 1; those up to `forgotten` may name weights that are gone. */
typedef struct forecast {
    uint64_t count, forgotten;
    uint64_t period; /* the present repeats what happened this many uses ago; 0 if nothing */
    uint64_t streak; /* right guesses in a row */
    aimdo_weight *log[FORECAST_LOG_LENGTH];
    uint64_t pair_seen_at[1U << FORECAST_PAIR_BITS];
    uint64_t count_at_call; /* as the latest call began */
} forecast;

/* True if the earlier guesses still stand, each now one step nearer. */
bool forecast_observe(forecast *self, aimdo_weight *used);
/* The use that comes after `skipped` others, or NULL if that is too far or often mispredicted. */
aimdo_weight *forecast_peek(const forecast *self, uint64_t skipped);
/* For a guess by the order of its set: an embedding, or a weight just used. */
bool forecast_rules_out(const forecast *self, const aimdo_weight *guessed);
/* Whether a use now would follow its last closely, with no call begun in between. */
bool forecast_is_repeat(const forecast *self, const aimdo_weight *weight);
void forecast_forget(forecast *self);

#endif
