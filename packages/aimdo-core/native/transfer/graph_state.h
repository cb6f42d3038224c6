/* What a captured graph reads of a device's weights.
 *
 * The graph has fixed addresses: homes, places in the ring, and page-locked host memory. Between
 * launches it pins nothing, so its weights give way like any others, and a launch brings them back.
 * Once one of those addresses is lost for good, the graph is outdated, and is never launched again.
 * The transfer lock guards all of it. */
#ifndef AIMDO_GRAPH_STATE_H
#define AIMDO_GRAPH_STATE_H

#include "transfer/ring.h"
#include "transfer/weight.h"

/* As bits. */
typedef enum graph_place {
    PLACE_HOME = 1,
    PLACE_SOURCE = 2, /* which is page-locked */
    PLACE_LOCKED_COPY = 4,
} graph_place;

typedef struct graph_read {
    aimdo_weight *weight;
    graph_place place;
    uint64_t address;        /* of a home */
    int64_t signature;       /* of a home, while the graph pins it */
    uint64_t uploaded_bytes; /* by each launch */
} graph_read;

struct aimdo_graph {
    struct transfer *transfer;
    aimdo_graph *next;
    graph_read *reads;
    uint64_t count, capacity;
    uint64_t ring_address, ring_bytes; /* 0 if it streams nothing */
    bool pins_ring;
    uint64_t owed_bytes;  /* until its first launch: see device/graph_memory.h */
    const char *outdated; /* why */
};

/* Lays a graph's uploads out over the device's ring, and captures them on a stream of its own. */
typedef struct recorder {
    aimdo_graph *graph; /* NULL between recordings */
    uploader uploads;
    ring ring;
    void *began; /* an event at the first lease, from which the uploads may start */
    bool has_begun, has_forked;
    uint64_t number;
} recorder;

#endif
