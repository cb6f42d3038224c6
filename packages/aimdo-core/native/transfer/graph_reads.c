#include "transfer/graph_reads.h"

#include <stdlib.h>

#include "transfer/lease_table.h"

graph_read *graph_add_read(aimdo_graph *graph, aimdo_weight *weight, graph_place place) {
    if (graph->outdated) return NULL;
    for (uint64_t i = weight->graph_reads ? graph->count : 0; i--;) {
        graph_read *read = &graph->reads[i];
        if (read->weight == weight && read->place == place) return read;
    }
    if (graph->count == graph->capacity) {
        uint64_t capacity = 2 * (graph->capacity + 1);
        graph_read *larger = realloc(graph->reads, capacity * sizeof *larger);
        if (!larger) return NULL;
        graph->reads = larger;
        graph->capacity = capacity;
    }
    weight->graph_reads++;
    graph->reads[graph->count] = (graph_read){.weight = weight, .place = place};
    return &graph->reads[graph->count++];
}

void graph_unpin(aimdo_graph *graph) {
    for (uint64_t i = 0; i < graph->count; i++) {
        graph_read *read = &graph->reads[i];
        if (read->signature <= 0) continue;
        aimdo_vbar_unpin(read->weight->set->vbar, read->weight->offset, read->weight->size);
        read->signature = 0;
    }
    if (graph->pins_ring) aimdo_vbar_unpin(graph->transfer->ring.vbar, 0, graph->ring_bytes);
    graph->pins_ring = false;
}

void graph_return_ring(aimdo_graph *graph) {
    if (graph->ring_bytes) graph->transfer->ring.graph_count--;
    graph->ring_bytes = 0;
}

void graph_drop_owed(aimdo_graph *graph) {
    aimdo_device *device = graph->transfer->device;
    uint64_t largest = graph->owed_bytes = 0;
    for (const aimdo_graph *other = graph->transfer->graphs; other; other = other->next)
        largest = greatest(largest, other->owed_bytes);
    os_lock(&device->state);
    device->graph_memory.unlaunched_bytes = largest;
    os_unlock(&device->state);
}

void recorder_let_go_of_ring(transfer *engine) {
    lease_abandon_ring(engine, &engine->recorder.ring);
    ring_clear(&engine->recorder.ring);
    engine->recorder.ring.vbar = NULL;
}

void graph_outdate(aimdo_graph *graph, const char *why) {
    if (graph->outdated) return;
    graph->outdated = why;
    if (graph == graph->transfer->recorder.graph) recorder_let_go_of_ring(graph->transfer);
    graph_unpin(graph);
    while (graph->count) graph->reads[--graph->count].weight->graph_reads--;
    graph_return_ring(graph);
    graph_drop_owed(graph);
}

static bool reads(const aimdo_graph *graph, const aimdo_weight *weight, unsigned places) {
    for (uint64_t i = 0; i < graph->count; i++) {
        if (graph->reads[i].weight == weight && (graph->reads[i].place & places)) return true;
    }
    return false;
}

int graphs_lose(aimdo_weight *weight, unsigned places, const char *why) {
    transfer *engine = weight->set->transfer;
    for (aimdo_graph *graph = engine->graphs; graph && weight->graph_reads; graph = graph->next) {
        if (!reads(graph, weight, places)) continue;
        if (graph == engine->launching) return fail(AIMDO_IN_USE, "a graph is being launched");
        graph_outdate(graph, why);
    }
    return AIMDO_OK;
}
