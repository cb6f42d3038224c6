/* Makes true, for one launch, what a graph took for granted when it was captured. */
#include "host/file_check.h"
#include "host/file_guard.h"
#include "residency/fault.h"
#include "residency/vbar.h"
#include "transfer/graph_reads.h"
#include "transfer/home.h"
#include "transfer/locked_copy.h"
#include "transfer/written.h"

#define EACH_READ(graph, where)                                                                    \
    for (graph_read *read = (graph)->reads; read < (graph)->reads + (graph)->count; read++)        \
        if (read->place == (where))

static int outdate(aimdo_graph *graph, const char *why) {
    graph_outdate(graph, why);
    return fail(AIMDO_OUTDATED, "%s", graph->outdated);
}

static int no_room(void) { return fail(AIMDO_EXHAUSTED, "no room for what the graph reads"); }

/* It also tells each file's guard to wait for the copy stream, which follows the launch. */
static int check_files(aimdo_graph *graph, bool launched) {
    transfer *engine = graph->transfer;
    const aimdo_file *checked = NULL;
    EACH_READ(graph, PLACE_SOURCE) {
        aimdo_file *file = read->weight->host.file;
        bool of_copy = read->weight->locked.of_copy;
        if (!file || of_copy || file == checked) continue;
        bool readable = file_begin_queuing(file, false, engine->device, engine->uploads.stream);
        if (readable) file_end_queuing(file);
        /* No guard waits for us, so only what has been read can be vouched for. */
        bool must_wait = launched && file->safety == AIMDO_FILE_UNGUARDED;
        int status = must_wait ? upload_drain(&engine->uploads) : AIMDO_OK;
        if (status != AIMDO_OK) return status;
        if (!readable || file_check_unchanged(file) != AIMDO_OK)
            return outdate(graph, "the file that it streams from has been written to");
        checked = file;
    }
    return AIMDO_OK;
}

static int pin_ring(aimdo_graph *graph) {
    ring *ring = &graph->transfer->ring;
    graph->pins_ring =
        vbar_pin_resident(ring->vbar, 0, graph->ring_bytes) ||
        (ring_map(ring, graph->ring_bytes) && vbar_pin_resident(ring->vbar, 0, graph->ring_bytes));
    if (!graph->pins_ring) return no_room();
    return vbar_address_of(ring->vbar, 0) == graph->ring_address ? AIMDO_OK
                                                                 : outdate(graph, WHY_MOVED);
}

static int pin_home(aimdo_graph *graph, graph_read *read) {
    aimdo_weight *weight = read->weight;
    aimdo_vbar *vbar = weight->set->vbar;
    if (!read->signature) read->signature = aimdo_vbar_fault(vbar, weight->offset, weight->size);
    if (!read->signature) read->signature = home_force(weight);
    if (read->signature <= 0) return read->signature ? (int)read->signature : no_room();
    return vbar_address_of(vbar, weight->offset) == read->address ? AIMDO_OK
                                                                  : outdate(graph, WHY_MOVED);
}

static int pin_all(aimdo_graph *graph) {
    /* Those that are there go first, so that the others cannot displace them. */
    EACH_READ(graph, PLACE_HOME) {
        const aimdo_weight *weight = read->weight;
        read->signature = vbar_pin_resident(weight->set->vbar, weight->offset, weight->size);
    }
    int status = graph->ring_bytes ? pin_ring(graph) : AIMDO_OK;
    EACH_READ(graph, PLACE_HOME) {
        if (status == AIMDO_OK) status = pin_home(graph, read);
    }
    return status;
}

static int fill_all(aimdo_graph *graph, void *stream) {
    int status = AIMDO_OK;
    EACH_READ(graph, PLACE_SOURCE) {
        if (status == AIMDO_OK) status = written_bring_back(read->weight);
    }
    EACH_READ(graph, PLACE_LOCKED_COPY) {
        if (status == AIMDO_OK) status = locked_copy_fill(read->weight);
    }
    EACH_READ(graph, PLACE_HOME) {
        if (status == AIMDO_OK) status = home_fill(read->weight, read->signature);
    }
    EACH_READ(graph, PLACE_HOME) {
        if (status == AIMDO_OK) status = weight_await(read->weight, &read->weight->home, stream);
    }
    return status;
}

static int take_ring(transfer *engine, void *stream) {
    upload_finish_queuing_all(&engine->uploads);
    transfer_restart_prefetch(engine);
    int status = ring_retire_all(&engine->ring);
    if (status == AIMDO_OK) status = transfer_order(engine, stream, engine->uploads.stream);
    engine->ring.launching = status == AIMDO_OK;
    return status;
}

static int begin(transfer *engine, aimdo_graph *graph, void *stream) {
    if (graph->outdated) return outdate(graph, NULL);
    if (engine->recorder.graph == graph || driver.is_capturing(stream))
        return fail(AIMDO_CAPTURING, "a graph of offloaded weights cannot be part of another");
    if (engine->launching || (graph->ring_bytes && ring_is_leased(&engine->ring)))
        return fail(AIMDO_IN_USE, "another thread is reading from the ring");
    engine->launching = graph;
    int status = check_files(graph, false);
    if (status == AIMDO_OK) status = pin_all(graph);
    if (status == AIMDO_OK) status = fill_all(graph, stream);
    if (status == AIMDO_OK && graph->ring_bytes) status = take_ring(engine, stream);
    if (status == AIMDO_OK) return status;
    engine->launching = NULL;
    graph_unpin(graph);
    return status;
}

int aimdo_graph_begin_launch(aimdo_graph *graph, void *stream) {
    driver_scope scope = transfer_enter(graph->transfer);
    int status = begin(graph->transfer, graph, stream);
    transfer_leave(graph->transfer, scope);
    return status;
}

static int end(transfer *engine, aimdo_graph *graph, void *stream) {
    /* So whoever waits for the uploads, to reuse the ring or to unlock a source, waits for it. */
    int status =
        engine->ring.launching ? transfer_order(engine, engine->uploads.stream, stream) : AIMDO_OK;
    engine->ring.launching = false;
    engine->launching = NULL;
    engine->replayed_last = true;
    if (graph->owed_bytes) graph_drop_owed(graph);
    for (uint64_t i = 0; i < graph->count; i++) {
        const graph_read *read = &graph->reads[i];
        read->weight->uploaded = read->weight->uploaded || read->uploaded_bytes;
        read->weight->set->uploaded_bytes += read->uploaded_bytes;
        engine->uploaded_bytes += read->uploaded_bytes;
    }
    graph_unpin(graph);
    /* A writer may have come meanwhile. */
    return status == AIMDO_OK ? check_files(graph, true) : status;
}

int aimdo_graph_end_launch(aimdo_graph *graph, void *stream) {
    transfer *engine = graph->transfer;
    driver_scope scope = transfer_enter(engine);
    int status = engine->launching == graph ? end(engine, graph, stream) : AIMDO_OK;
    transfer_leave(engine, scope);
    return status;
}
