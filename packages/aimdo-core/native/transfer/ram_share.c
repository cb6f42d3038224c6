#include "transfer/ram_share.h"

#include <stdlib.h>

#include "host/left_extents.h"
#include "host/ram_budget.h"
#include "transfer/locked_copy.h"
#include "transfer/unlocking.h"

#define FRESH_NS 250000000U
/* A new place leaves this part of the room, or every ripple in free RAM would cost a read. */
#define ROOM_PER_SLACK 128

/* The first have the best claim. A weight that has a place keeps it against its equals. */
typedef enum standing {
    STREAMS_FOR_A_BETTER, /* a graph, or a model that outranks the one that is reading */
    STREAMS_AND_HAS_PLACE,
    STREAMS,
    STREAMS_FOR_ANOTHER,
    STAYS_AND_HAS_PLACE,
    STAYS
} standing;

typedef struct claim {
    aimdo_weight *weight;
    standing standing;
} claim;

static _Atomic uint64_t shared_bytes; /* on every device */

static uint64_t number_of(const aimdo_weight *weight) {
    return weight->host.file->first_number + weight->host.file_offset;
}

static void set_place(aimdo_weight *weight, bool has_place) {
    uint64_t change = (uint64_t)(has_place - weight->has_place_in_ram) * weight->host.size;
    weight->has_place_in_ram = has_place;
    shared_bytes += change;
}

void ram_share_leave(aimdo_weight *weight) {
    if (weight->has_place_in_ram)
        left_extents_add(weight->host.file, number_of(weight), weight->host.size);
    set_place(weight, false);
}

static bool outranks(const aimdo_vbar *vbar, const aimdo_vbar *other) {
    os_mutex *state = &other->device->state;
    os_lock(state);
    while (other && other != vbar) other = other->above;
    os_unlock(state);
    return other != NULL;
}

static standing standing_of(const aimdo_weight *weight, const aimdo_weights *reader,
                            bool is_better) {
    bool is_read_whole = !weight->on_demand || weight->streamed_before;
    bool streams =
        vbar_peek(weight->set->vbar, weight->offset, weight->size, 0) == RANGE_ABOVE_WATERMARK &&
        (is_read_whole || weight->copy.address);
    if (weight->graph_reads && (weight->locked.size || weight->copy.address))
        return STREAMS_FOR_A_BETTER;
    if (!streams) return weight->has_place_in_ram ? STAYS_AND_HAS_PLACE : STAYS;
    if (weight->set == reader) return weight->has_place_in_ram ? STREAMS_AND_HAS_PLACE : STREAMS;
    return is_better ? STREAMS_FOR_A_BETTER : STREAMS_FOR_ANOTHER;
}

/* Whatever lies above an offset is spread evenly over a pass. So the disk gets the end of a model
 * that is reading, and works all along. Of other weights, those stay that would stream soonest. */
static int compare(const void *first, const void *second) {
    const claim *a = first;
    const claim *b = second;
    if (a->standing != b->standing) return a->standing < b->standing ? -1 : 1;
    int order = (a->weight->offset > b->weight->offset) - (a->weight->offset < b->weight->offset);
    return a->standing <= STREAMS ? order : -order;
}

/* Those of the reader's weights, and of any that have a place. */
static uint64_t list_claims(const aimdo_weights *reader, claim *claims) {
    uint64_t count = 0;
    for (const aimdo_weights *set = reader->transfer->sets; set; set = set->next) {
        bool is_better = outranks(set->vbar, reader->vbar);
        for (uint64_t i = 0; i < set->count; i++) {
            aimdo_weight *weight = set->weights[i];
            if (!weight->host.file || weight->closed) continue;
            if (!weight->has_place_in_ram)
                set_place(weight, left_extents_take(number_of(weight), weight->host.size) ||
                                      weight->locked.size || weight->copy.address);
            if (set == reader || weight->has_place_in_ram)
                claims[count++] = (claim){weight, standing_of(weight, reader, is_better)};
        }
    }
    qsort(claims, count, sizeof *claims, compare);
    return count;
}

/* The system would drop the bytes that were read longest ago instead. */
static void take_place_away(aimdo_weight *weight) {
    if (weight->graph_reads || unlock_weight(weight) != AIMDO_OK || weight->copy.address) return;
    file_uncache(weight->host.file, weight->host.file_offset, weight->host.size);
    set_place(weight, false);
    weight->is_only_on_disk = true;
}

static void drop_left(aimdo_file *file, uint64_t number, uint64_t size) {
    file_uncache(file, number - file->first_number, size);
}

static uint64_t room_for(const claim *claims, uint64_t count) {
    uint64_t room = ram_cache_bytes();
    for (uint64_t i = 0; i < count; i++) {
        const aimdo_weight *weight = claims[i].weight;
        room += weight->copy.locked_bytes + (weight->has_place_in_ram ? weight->host.size : 0);
    }
    return room - least(room, shared_bytes);
}

/* Returns the room that is left. */
static uint64_t grant(const claim *claims, uint64_t count, uint64_t room, uint64_t slack_bytes) {
    for (const claim *each = claims; each < claims + count; each++) {
        aimdo_weight *weight = each->weight;
        if (weight->host.size + (weight->has_place_in_ram ? 0 : slack_bytes) <= room) {
            set_place(weight, true);
            room -= weight->host.size;
            continue;
        }
        if (weight->has_place_in_ram) take_place_away(weight);
        weight->set->ram_is_short = true;
    }
    return room;
}

static void share_out(aimdo_weights *reader) {
    uint64_t count = 1;
    for (const aimdo_weights *set = reader->transfer->sets; set; set = set->next)
        count += set->count;
    claim *claims = malloc(count * sizeof *claims);
    if (!claims) return;
    count = list_claims(reader, claims);
    uint64_t streaming = 0;
    while (streaming < count && claims[streaming].standing < STAYS_AND_HAS_PLACE) streaming++;
    uint64_t room = room_for(claims, count);
    uint64_t slack_bytes = room / ROOM_PER_SLACK;
    reader->ram_is_short = false;
    room = grant(claims, streaming, room, slack_bytes);
    room -= left_extents_trim(room, drop_left);
    grant(claims + streaming, count - streaming, room, slack_bytes);
    free(claims);
}

bool ram_share_includes(aimdo_weight *weight) {
    aimdo_weights *set = weight->set;
    if (weight->locked.size || locked_copy_stands_for_file(weight)) return true;
    bool is_due = os_now_ns() - set->ram_shared_at_ns > FRESH_NS;
    if (is_due && !set->transfer->recorder.graph && !aimdo_capture_active()) {
        share_out(set);
        set->ram_shared_at_ns = os_now_ns();
    }
    return weight->has_place_in_ram || !set->ram_is_short;
}
