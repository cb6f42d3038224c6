/* Simulated graphs. A launch runs their copies in an order that is legal, but as unkind as can be:
 * by turns, the streams that were forked go as early and as late as their dependencies allow. */
#include <stdlib.h>

#include "sim.h"

#define MAX_LANES 4

typedef struct node {
    unsigned lane;
    uint64_t after; /* the number of another node, from 1; or 0 */
    const void *recorded;
    sim_copy copy;
    bool done;
} node;

struct aimdo_sim_graph {
    void *lanes[MAX_LANES]; /* the first is where the capture began */
    unsigned lane_count, launches;
    node *nodes;
    uint64_t count;
};

static aimdo_sim_graph *capture;

static unsigned lane_of(const void *stream) {
    unsigned lane = 0;
    while (lane < capture->lane_count && capture->lanes[lane] != stream) lane++;
    return lane;
}

bool sim_is_captured(const void *stream) {
    return capture && lane_of(stream) < capture->lane_count;
}

static int add(const void *stream, node added) {
    node *larger = realloc(capture->nodes, (capture->count + 1) * sizeof *larger);
    if (!larger) return DRIVER_OUT_OF_MEMORY;
    added.lane = lane_of(stream);
    larger[capture->count++] = added;
    capture->nodes = larger;
    return DRIVER_OK;
}

int sim_capture_copy(const void *stream, sim_copy copy) {
    return add(stream, (node){.copy = copy});
}

int sim_capture_record(const void *stream, const void *event) {
    return add(stream, (node){.recorded = event});
}

static uint64_t record_of(const void *event) {
    uint64_t number = capture ? capture->count : 0;
    while (number && capture->nodes[number - 1].recorded != event) number--;
    return number;
}

bool sim_event_is_captured(const void *event) { return record_of(event) != 0; }

int sim_capture_wait(void *stream, const void *event) {
    if (!record_of(event)) return sim_violation(); /* a graph cannot wait for work outside it */
    if (!sim_is_captured(stream)) {
        if (capture->lane_count == MAX_LANES) return sim_violation();
        capture->lanes[capture->lane_count++] = stream;
    }
    return add(stream, (node){.after = record_of(event)});
}

void aimdo_sim_begin_graph(void *stream) {
    os_lock(&sim_lock);
    capture = calloc(1, sizeof *capture);
    if (capture) capture->lanes[capture->lane_count++] = stream;
    os_unlock(&sim_lock);
}

static bool is_joined(const aimdo_sim_graph *graph, unsigned lane) {
    uint64_t last = graph->count;
    while (graph->nodes[last - 1].lane != lane) last--;
    for (uint64_t i = last; i < graph->count; i++) {
        if (graph->nodes[i].after == last) return true;
    }
    return false;
}

aimdo_sim_graph *aimdo_sim_end_graph(void) {
    os_lock(&sim_lock);
    aimdo_sim_graph *graph = capture;
    capture = NULL;
    for (unsigned lane = 1; graph && lane < graph->lane_count; lane++) {
        if (is_joined(graph, lane)) continue;
        aimdo_sim_destroy_graph(graph);
        graph = NULL;
    }
    os_unlock(&sim_lock);
    return graph;
}

void aimdo_sim_destroy_graph(aimdo_sim_graph *graph) {
    free(graph->nodes);
    free(graph);
}

static bool run_next_of(aimdo_sim_graph *graph, unsigned lane) {
    for (node *next = graph->nodes; next < graph->nodes + graph->count; next++) {
        if (next->done || next->lane != lane) continue;
        if (next->after && !graph->nodes[next->after - 1].done) return false;
        sim_perform_copy(next->copy);
        next->done = true;
        return true;
    }
    return false;
}

void sim_run_graph(aimdo_sim_graph *graph) {
    for (uint64_t i = 0; i < graph->count; i++) graph->nodes[i].done = false;
    bool forks_first = graph->launches++ % 2;
    for (unsigned turn = 0; turn < graph->lane_count;) {
        bool ran = run_next_of(graph, forks_first ? graph->lane_count - 1 - turn : turn);
        turn = ran ? 0 : turn + 1;
    }
}
