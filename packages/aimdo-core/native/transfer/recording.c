#include "transfer/recording.h"

#include "device/graph_memory.h"
#include "residency/fault.h"
#include "residency/vbar.h"
#include "transfer/graph_reads.h"
#include "transfer/home.h"
#include "transfer/locked_copy.h"
#include "transfer/pagelock.h"
#include "transfer/unlocking.h"
#include "transfer/written.h"

/* Where a graph can upload it from, or 0. */
static unsigned lock_for_graph(aimdo_weight *weight) {
    if (pagelock_whole(weight)) return PLACE_SOURCE;
    return locked_copy_make(weight) ? PLACE_LOCKED_COPY : 0;
}

/* Nothing says which weights the graph will read, so it is all that have had no room. */
static void lock_beforehand(const transfer *engine) {
    for (const aimdo_weights *set = engine->sets; set; set = set->next) {
        for (uint64_t i = 0; i < set->count; i++) {
            aimdo_weight *weight = set->weights[i];
            vbar_presence presence = vbar_peek(set->vbar, weight->offset, weight->size, 0);
            if (weight->closed || presence != RANGE_ABOVE_WATERMARK) continue;
            if (weight->embedding)
                locked_copy_make(weight);
            else if (weight->streamed_before)
                lock_for_graph(weight);
        }
    }
}

static int set_up(transfer *engine, recorder *self) {
    self->uploads.device = engine->device;
    self->uploads.captured = true;
    self->ring.uploads = &self->uploads;
    int code = DRIVER_OK;
    if (!self->uploads.stream) RETRY(code, driver.create_stream(&self->uploads.stream));
    if (code == DRIVER_OK && !self->began)
        RETRY(code, driver.create_event(EVENT_ORDERS_STREAMS, &self->began));
    return check_driver(code, "prepare a graph's uploads");
}

static int begin(transfer *engine, aimdo_graph *graph) {
    recorder *self = &engine->recorder;
    if (self->graph) return fail(AIMDO_IN_USE, "another graph is being recorded");
    int status = set_up(engine, self);
    if (status != AIMDO_OK) return status;
    if (driver.locks_break_captures) lock_beforehand(engine);
    upload_finish_queuing_all(&engine->uploads);
    device_quiesce(engine->device);
    graph_memory_begin(engine->device);
    self->graph = graph;
    self->number++;
    self->has_begun = self->has_forked = false;
    return AIMDO_OK;
}

int aimdo_graph_begin_recording(aimdo_graph *graph) {
    driver_scope scope = transfer_enter(graph->transfer);
    int status = begin(graph->transfer, graph);
    transfer_leave(graph->transfer, scope);
    return status;
}

void aimdo_graph_end_recording(aimdo_graph *graph) {
    transfer *engine = graph->transfer;
    driver_scope scope = transfer_enter(engine);
    if (engine->recorder.graph == graph) {
        atomic_store(&engine->device->quiescent, false);
        recorder_let_go_of_ring(engine);
        engine->recorder.graph = NULL;
        graph->owed_bytes = graph_memory_end(engine->device);
        if (graph->outdated) graph_drop_owed(graph);
        graph_unpin(graph);
        if (!engine->recorder.has_forked) graph_return_ring(graph);
        unlock_unread_copies(engine);
    }
    transfer_leave(engine, scope);
}

static bool pin_ring(transfer *engine, aimdo_graph *graph, uint64_t needed_bytes) {
    ring *shared = &engine->ring;
    if (graph->ring_bytes) return true;
    if (!ring_map(shared, needed_bytes)) return false;
    if (!vbar_pin_resident(shared->vbar, 0, shared->usable_bytes)) return false;
    graph->pins_ring = true;
    graph->ring_address = vbar_address_of(shared->vbar, 0);
    graph->ring_bytes = engine->recorder.ring.usable_bytes = shared->usable_bytes;
    engine->recorder.ring.vbar = shared->vbar;
    shared->graph_count++;
    return true;
}

static bool is_short_of_room(const aimdo_weights *set) {
    uint64_t wanted_bytes = 0;
    for (uint64_t i = 0; i < set->count; i++) {
        const aimdo_weight *weight = set->weights[i];
        if (weight->closed || weight->embedding) continue;
        if (vbar_peek(set->vbar, weight->offset, weight->size, 0) == RANGE_ABOVE_WATERMARK)
            return true;
        wanted_bytes += weight->size;
    }
    aimdo_vbar_info held;
    aimdo_vbar_describe(set->vbar, &held);
    return wanted_bytes > held.resident_bytes + aimdo_device_spare_bytes(set->vbar->device);
}

static int fail_to_remember(const aimdo_graph *graph) {
    if (graph->outdated) return fail(AIMDO_OUTDATED, "%s", graph->outdated);
    return fail(AIMDO_EXHAUSTED, "no host memory for a graph");
}

static int capture_upload(recorder *self, graph_read *read, ring_slot *slot, void *stream) {
    const aimdo_weight *weight = read->weight;
    host_source source = {.address = weight->host.address, .size = weight->host.size};
    locked_part locked = weight->locked;
    if (read->place == PLACE_LOCKED_COPY || weight->host.file) {
        source.address = read->place == PLACE_LOCKED_COPY
                             ? locked_copy_on_host(weight)
                             : locked.address + (weight->host.file_offset % OS_MAPPING_ALIGNMENT);
        locked = (locked_part){.address = source.address, .size = source.size};
    }
    int code = DRIVER_OK;
    if (!self->has_forked) RETRY(code, driver.order_after_event(self->uploads.stream, self->began));
    if (code != DRIVER_OK) {
        aimdo_vbar_unpin(self->ring.vbar, slot->offset, slot->size);
        return check_driver(code, "capture an upload");
    }
    self->has_forked = true;
    upload_start(&self->uploads, &slot->copy, source, locked, self->ring.vbar, slot->offset);
    read->uploaded_bytes += source.size;
    code = slot->copy.code;
    if (code == DRIVER_OK) RETRY(code, driver.order_after_event(stream, slot->copy.ready));
    return check_driver(code, "capture an upload");
}

static int64_t pin_slot(transfer *engine, aimdo_weight *weight, void *stream) {
    recorder *self = &engine->recorder;
    ring_slot *slot = ring_find(&self->ring, weight);
    if (slot && ring_lease(&self->ring, slot, stream))
        return (int64_t)vbar_address_of(self->ring.vbar, slot->offset);

    if (ring_bytes_for(weight) > engine->ring.planned_bytes) return 0;
    unsigned place = lock_for_graph(weight);
    if (!place) return 0;
    graph_read *read = graph_add_read(self->graph, weight, (graph_place)place);
    if (!read) return fail_to_remember(self->graph);
    if (!pin_ring(engine, self->graph, ring_bytes_for(weight))) return 0;
    slot = ring_claim_now(&self->ring, weight);
    if (!slot) return 0;
    ring_lease(&self->ring, slot, stream);
    int status = capture_upload(self, read, slot, stream);
    uint64_t address = vbar_address_of(self->ring.vbar, slot->offset);
    if (status == AIMDO_OK) return (int64_t)address;
    ring_release(&self->ring, address, stream);
    graph_outdate(self->graph, "one of its uploads could not be captured");
    return status;
}

/* The lease has pinned it. The graph does too, or the capture's allocations would take its room. */
static int64_t keep_home(aimdo_graph *graph, aimdo_weight *weight) {
    aimdo_vbar *vbar = weight->set->vbar;
    graph_read *read = graph_add_read(graph, weight, PLACE_HOME);
    if (!read) {
        aimdo_vbar_unpin(vbar, weight->offset, weight->size);
        return fail_to_remember(graph);
    }
    if (!read->signature) read->signature = vbar_pin_resident(vbar, weight->offset, weight->size);
    read->address = vbar_address_of(vbar, weight->offset);
    return (int64_t)read->address;
}

int64_t recording_pin(aimdo_weight *weight, void *stream, lease_route route) {
    transfer *engine = weight->set->transfer;
    recorder *self = &engine->recorder;
    aimdo_graph *graph = self->graph;
    if (graph->outdated) return fail_to_remember(graph);
    if (!self->has_begun) {
        int code;
        RETRY(code, driver.record_event(self->began, stream));
        if (code != DRIVER_OK) return check_driver(code, "begin a graph");
        self->has_begun = true;
    }
    /* Now, since the homes that the graph goes on to pin will not give way to it. */
    if (weight->set->recording != self->number && engine->ring.planned_bytes &&
        is_short_of_room(weight->set))
        pin_ring(engine, graph, 1);
    weight->set->recording = self->number;
    bool has_home = route != ROUTE_STORED;
    int64_t signature = has_home ? written_pin_if_dirty(weight) : 0;
    if (signature == 0 && has_home)
        signature = aimdo_vbar_fault(weight->set->vbar, weight->offset, weight->size);
    if (signature == 0 && weight->derived && has_home && route != ROUTE_HOME) return 0;
    bool by_rows = has_home ? route >= ROUTE_ROWS : weight->embedding;
    if (signature == 0 && by_rows && locked_copy_make_for_kernels(weight))
        return graph_add_read(graph, weight, PLACE_LOCKED_COPY)
                   ? (int64_t)locked_copy_on_device(weight)
                   : fail_to_remember(graph);
    int64_t address = signature == 0 && route != ROUTE_HOME ? pin_slot(engine, weight, stream) : 0;
    if (address || !has_home) return address;
    if (signature == 0) signature = home_force(weight);
    return signature > 0 ? keep_home(graph, weight) : signature;
}
