#include "transfer/forecast.h"

#include "transfer/weight.h"

#define MAX_HORIZON 128
/* One wrong guess of a weight is forgiven. More than one in seventeen, and it is routed by data. */
#define MISPREDICTION_COST 16U
#define MAX_MISPREDICTIONS 64

static aimdo_weight *use_at(const forecast *self, uint64_t position) {
    bool known = position > self->forgotten && self->count - position < FORECAST_LOG_LENGTH - 1;
    return known ? self->log[position % FORECAST_LOG_LENGTH] : NULL;
}

static aimdo_weight *guess(const forecast *self, uint64_t skipped) {
    if (self->period)
        return skipped < self->period ? use_at(self, self->count + 1 + skipped - self->period)
                                      : NULL;
    const aimdo_weight *last = use_at(self, self->count);
    if (!last || skipped + 1 >= last->set->count) return NULL;
    return last->set->weights[(last->index + 1 + skipped) % last->set->count];
}

static uint64_t *pair_slot(forecast *self, const aimdo_weight *first, const aimdo_weight *second) {
    uint64_t hash = (((uintptr_t)first * GOLDEN_RATIO) + (uintptr_t)second) * GOLDEN_RATIO;
    return &self->pair_seen_at[hash >> (64U - FORECAST_PAIR_BITS)];
}

bool forecast_observe(forecast *self, aimdo_weight *used) {
    uint64_t last_use = used->last_use;
    used->last_use = self->count + 1;
    aimdo_weight *expected = guess(self, 0);
    bool right = expected == used;
    uint64_t period = self->period;
    if (right && used->mispredictions) used->mispredictions--;
    if (!right && period && expected)
        expected->mispredictions =
            (unsigned)least(expected->mispredictions + MISPREDICTION_COST, MAX_MISPREDICTIONS);
    const aimdo_weight *previous = use_at(self, self->count);
    uint64_t *pair = pair_slot(self, previous, used);
    if (!right || !period) {
        /* The pair tells apart the places of a weight that is used twice in a pass. */
        bool pair_recurs = use_at(self, *pair) == used && use_at(self, *pair - 1) == previous;
        uint64_t precedent = pair_recurs ? *pair : last_use;
        self->period = use_at(self, precedent) ? self->count + 1 - precedent : 0;
    }
    *pair = ++self->count;
    self->log[self->count % FORECAST_LOG_LENGTH] = used;
    /* Layers are seldom registered in quite the order of their use. */
    uint64_t after_miss = period ? 0 : self->streak / 2;
    self->streak = right ? least(self->streak + 1, MAX_HORIZON) : after_miss;
    return right && period == self->period;
}

aimdo_weight *forecast_peek(const forecast *self, uint64_t skipped) {
    /* A wrong guess wastes all that is in the ring, so depth has to be earned. */
    uint64_t horizon = least(self->streak * self->streak / 8, MAX_HORIZON);
    aimdo_weight *next = skipped < horizon ? guess(self, skipped) : NULL;
    return next && next->mispredictions <= MISPREDICTION_COST ? next : NULL;
}

static bool was_just_used(const forecast *self, const aimdo_weight *weight) {
    return self->count - weight->last_use < weight->set->count / 2;
}

bool forecast_rules_out(const forecast *self, const aimdo_weight *guessed) {
    if (!guessed->last_use) return guessed->on_demand;
    return !self->period && was_just_used(self, guessed);
}

bool forecast_is_repeat(const forecast *self, const aimdo_weight *weight) {
    return weight->last_use > self->count_at_call && was_just_used(self, weight);
}

void forecast_forget(forecast *self) {
    self->forgotten = self->count;
    self->period = 0;
}
