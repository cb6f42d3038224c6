/* The life of a graph. Capturing it is in recording.c, and launching it in launch.c. */
#include <stdlib.h>

#include "transfer/graph_reads.h"
#include "transfer/transfer.h"
#include "transfer/unlocking.h"

int aimdo_graph_create(aimdo_device *device, aimdo_graph **created) {
    aimdo_graph *graph = calloc(1, sizeof *graph);
    if (!graph) return fail(AIMDO_EXHAUSTED, "no host memory for a graph");
    transfer *engine = graph->transfer = device->transfer;
    os_lock(&engine->lock);
    graph->next = engine->graphs;
    engine->graphs = graph;
    os_unlock(&engine->lock);
    *created = graph;
    return AIMDO_OK;
}

int aimdo_graph_close(aimdo_graph *graph) {
    transfer *engine = graph->transfer;
    aimdo_graph_end_recording(graph);
    driver_scope scope = transfer_enter(engine);
    graph_outdate(graph, "it has been reset");
    int status = unlock_unread_copies(engine);
    transfer_leave(engine, scope);
    return status;
}

int aimdo_graph_destroy(aimdo_graph *graph) {
    int status = aimdo_graph_close(graph);
    if (status != AIMDO_OK) return status;
    transfer *engine = graph->transfer;
    os_lock(&engine->lock);
    aimdo_graph **link = &engine->graphs;
    while (*link != graph) link = &(*link)->next;
    *link = graph->next;
    os_unlock(&engine->lock);
    free(graph->reads);
    free(graph);
    return AIMDO_OK;
}
