#include "editor.h"

#include <string.h>

enum { OWN = 2, SAMPLES = 8, SAMPLE_BYTES = 64, LEAST_ROUNDS = 100 };

typedef struct own_weight {
    aimdo_weight *handle; /* NULL while it is dropped */
    char *bytes;
    uint64_t size, sampled_at;
} own_weight;

typedef struct sampler {
    void *stream;
    unsigned count;
    char got[SAMPLES][SAMPLE_BYTES], expected[SAMPLES][SAMPLE_BYTES];
} sampler;

static char *allocate(uint64_t size) {
    char *bytes = malloc(size);
    if (!bytes) abort();
    return bytes;
}

static void check_samples(sampler *self) {
    aimdo_sim_wait_for_stream(self->stream);
    REQUIRE(memcmp(self->got, self->expected, (size_t)self->count * SAMPLE_BYTES) == 0);
    self->count = 0;
}

/* Queues a slow read of the bytes last written, which the next change must not overtake. */
static void sample(sampler *self, const own_weight *weight) {
    int64_t address = aimdo_weight_acquire(weight->handle, self->stream);
    REQUIRE(address >= 0);
    if (address <= 0) return;
    memcpy(self->expected[self->count], weight->bytes + weight->sampled_at, SAMPLE_BYTES);
    aimdo_sim_download(self->got[self->count++], (uint64_t)address + weight->sampled_at,
                       SAMPLE_BYTES, self->stream);
    REQUIRE(aimdo_weight_release(weight->handle, (uint64_t)address, self->stream) == AIMDO_OK);
    if (self->count == SAMPLES) check_samples(self);
}

static void overwrite(editor *self, own_weight *weight, uint64_t at) {
    REQUIRE(aimdo_weight_invalidate(weight->handle, at, at + SAMPLE_BYTES) == AIMDO_OK);
    memset(weight->bytes + at, (int)next_random(&self->seed, 256), SAMPLE_BYTES);
    REQUIRE(aimdo_weight_invalidate(weight->handle, at, at + SAMPLE_BYTES) == AIMDO_OK);
}

static void drop(own_weight *weight) {
    if (!weight->handle) return;
    REQUIRE(aimdo_weight_drop(weight->handle) == 1);
    REQUIRE(aimdo_weight_acquire(weight->handle, NULL) == AIMDO_CLOSED);
    free(weight->bytes);
    weight->handle = NULL;
}

/* The first sometimes runs over into the page of the second. */
static void replace(editor *self, own_weight *weight, unsigned which) {
    drop(weight);
    if (!next_random(&self->seed, 3)) REQUIRE(aimdo_weights_trim(self->set) >= 0);
    uint64_t size = which ? MIB / 2 : (1 + next_random(&self->seed, 3)) * MIB;
    char *bytes = memset(allocate(size), (int)next_random(&self->seed, 256), size);
    aimdo_weight_spec spec = {(uintptr_t)bytes, size, .offset = which ? 3 * MIB : 0};
    int put = aimdo_weights_put(self->set, self->count + which, &spec);
    REQUIRE(put >= 0);
    if (put > 0)
        *weight = (own_weight){aimdo_weights_at(self->set, self->count + which), bytes, size, 0};
    else
        free(bytes);
}

/* The address sanitizer sees any later read of the old copy. */
static void move_source(editor *self, unsigned index, char **copy, bool back) {
    aimdo_weight_spec spec = self->specs[index];
    char *next = back ? NULL : memcpy(allocate(spec.size), (const char *)spec.source, spec.size);
    if (next) spec.source = (uintptr_t)next;
    aimdo_weight *weight = aimdo_weights_at(self->set, index);
    REQUIRE(aimdo_weight_change_source(weight, &spec) == AIMDO_OK);
    free(*copy);
    *copy = next;
}

static void disturb_another(editor *self, char **copies) {
    unsigned index = next_random(&self->seed, self->count);
    move_source(self, index, &copies[index], false);
    uint64_t begin = next_random(&self->seed, 64) * MIB / 32;
    aimdo_weight *weight = aimdo_weights_at(self->set, index);
    REQUIRE(aimdo_weight_invalidate(weight, begin, begin + (MIB / 8)) == AIMDO_OK);
}

void edit_weights(void *argument) {
    editor *self = argument;
    own_weight own[OWN] = {0};
    sampler reads = {.stream = aimdo_sim_create_stream()};
    aimdo_sim_delay_stream(reads.stream, 2000000);
    char **copies = (char **)calloc(self->count, sizeof *copies);
    if (!copies) abort();
    for (unsigned round = 0; *self->readers_left || round < LEAST_ROUNDS; round++) {
        unsigned which = round < OWN ? round : next_random(&self->seed, OWN);
        own_weight *weight = &own[which];
        if (!weight->handle || !next_random(&self->seed, 6)) replace(self, weight, which);
        if (!weight->handle) continue;
        sample(&reads, weight);
        overwrite(self, weight, weight->sampled_at);
        weight->sampled_at = (weight->size - SAMPLE_BYTES) * next_random(&self->seed, 8) / 7;
        overwrite(self, weight, weight->sampled_at);
        sample(&reads, weight);
        if (round % 4 == 0) disturb_another(self, copies);
    }
    check_samples(&reads);
    for (unsigned i = 0; i < OWN; i++) drop(&own[i]);
    for (unsigned i = 0; i < self->count; i++) move_source(self, i, &copies[i], true);
    free((void *)copies);
}
