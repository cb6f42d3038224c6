/* Simulated streams, each a thread that works through a queue, and their events. */
#include <stdlib.h>
#include <string.h>

#include "sim.h"

#define NS_PER_MS 1e6

/* A place in a stream. With no stream, it has been reached. */
typedef struct position {
    struct sim_stream *stream;
    uint64_t task_count;
} position;

typedef struct sim_event {
    position recorded;
    uint64_t reached_at_ns;
    unsigned references;
} sim_event;

typedef struct task {
    position after;
    sim_event *stamped;
    sim_copy copy;
    aimdo_sim_graph *graph;
    struct task *next;
    char snapshot[]; /* of a pageable source */
} task;

typedef struct sim_stream {
    task *first, *last;
    uint64_t queued_count, done_count, delay_ns;
    unsigned card;
    struct sim_stream *next;
} sim_stream;

static sim_stream *streams;
static os_cond progress;

static bool is_reached(position place) {
    return !place.stream || place.stream->done_count >= place.task_count;
}

static void wait_until(position place) {
    while (!is_reached(place)) os_wait(&progress, &sim_lock);
}

static position end_of(sim_stream *stream) {
    return (position){stream, stream ? stream->queued_count : 0};
}

static void drop_event(sim_event *event) {
    if (--event->references == 0) free(event);
}

static void perform(task *next) {
    wait_until(next->after);
    if (next->stamped) {
        next->stamped->reached_at_ns = os_now_ns();
        drop_event(next->stamped);
    }
    sim_perform_copy(next->copy);
    if (next->graph) sim_run_graph(next->graph);
    free(next);
}

static void run_stream(void *argument) {
    sim_stream *stream = argument;
    os_lock(&sim_lock);
    for (;;) {
        while (!stream->first) os_wait(&progress, &sim_lock);
        task *next = stream->first;
        stream->first = next->next;
        uint64_t delay_ns = next->copy.size || next->graph ? stream->delay_ns : 0;
        os_unlock(&sim_lock);
        if (delay_ns) os_sleep_ns(delay_ns);
        os_lock(&sim_lock);
        perform(next);
        stream->done_count++;
        os_wake_all(&progress);
    }
}

static int submit(sim_stream *stream, task work, uint64_t snapshot_bytes) {
    if (stream && stream->card != sim_card) return sim_violation();
    task *queued = malloc(sizeof *queued + snapshot_bytes);
    if (!queued) return DRIVER_OUT_OF_MEMORY;
    *queued = work;
    if (snapshot_bytes)
        queued->copy.source = memcpy(queued->snapshot, work.copy.source, snapshot_bytes);
    if (work.stamped) work.stamped->references++;
    if (!stream) {
        perform(queued);
        return DRIVER_OK;
    }
    *(stream->first ? &stream->last->next : &stream->first) = queued;
    stream->last = queued;
    stream->queued_count++;
    os_wake_all(&progress);
    return DRIVER_OK;
}

static sim_stream *start_stream(void) {
    sim_stream *stream = calloc(1, sizeof *stream);
    if (!stream || !os_thread_start(run_stream, stream)) {
        free(stream);
        return NULL;
    }
    stream->card = sim_card;
    stream->next = streams;
    streams = stream;
    return stream;
}

int sim_create_stream(void **stream) {
    int code = sim_begin("create_stream");
    if (code) return code;
    *stream = start_stream();
    return sim_end(*stream ? DRIVER_OK : DRIVER_OUT_OF_MEMORY);
}

int sim_wait_for_stream(void *stream) {
    int code = sim_begin("wait_for_stream");
    if (code) return code;
    wait_until(end_of(stream));
    return sim_end(DRIVER_OK);
}

int sim_synchronize(void) {
    int code = sim_begin("synchronize");
    if (code) return code;
    sim.fences++;
    for (sim_stream *stream = streams; stream; stream = stream->next) wait_until(end_of(stream));
    return sim_end(DRIVER_OK);
}

int sim_upload(uint64_t destination, const void *source, uint64_t size, void *stream) {
    int code = sim_begin("upload");
    if (code) return code;
    sim_host_kind kind = sim_classify_host(source, size);
    if (kind == HOST_STRADDLING) return sim_end(sim_violation());
    if (kind != HOST_PAGEABLE) code = sim_failure_of("locked_upload");
    if (code) return sim_end(code);
    sim_copy copy = {(void *)destination, source, size, destination, kind};
    if (sim_is_captured(stream))
        return sim_end(kind == HOST_PAGEABLE ? sim_violation() : sim_capture_copy(stream, copy));
    return sim_end(submit(stream, (task){.copy = copy}, kind == HOST_PAGEABLE ? size : 0));
}

int sim_create_event(driver_event_kind kind, void **event) {
    (void)kind;
    int code = sim_begin("create_event");
    if (code) return code;
    sim_event *created = calloc(1, sizeof *created);
    if (!created) return sim_end(DRIVER_OUT_OF_MEMORY);
    created->references = 1;
    *event = created;
    return sim_end(DRIVER_OK);
}

int sim_destroy_event(void *event) {
    int code = sim_begin("destroy_event");
    if (code) return code;
    drop_event(event);
    return sim_end(DRIVER_OK);
}

int sim_record_event(void *event, void *stream) {
    int code = sim_begin("record_event");
    if (code) return code;
    if (sim_is_captured(stream)) return sim_end(sim_capture_record(stream, event));
    sim_event *stamped = event;
    if (stream)
        code = submit(stream, (task){.stamped = stamped}, 0);
    else
        stamped->reached_at_ns = os_now_ns();
    if (code == DRIVER_OK) stamped->recorded = end_of(stream);
    return sim_end(code);
}

int sim_query_event(void *event) {
    int code = sim_begin("query_event");
    if (code) return code;
    return sim_end(is_reached(((sim_event *)event)->recorded) ? DRIVER_OK : DRIVER_NOT_READY);
}

int sim_wait_for_event(void *event) {
    int code = sim_begin("wait_for_event");
    if (code) return code;
    wait_until(((sim_event *)event)->recorded);
    return sim_end(DRIVER_OK);
}

int sim_order_after_event(void *stream, void *event) {
    int code = sim_begin("order_after_event");
    if (code) return code;
    if (sim_is_captured(stream) || sim_event_is_captured(event))
        return sim_end(sim_capture_wait(stream, event));
    return sim_end(submit(stream, (task){.after = ((sim_event *)event)->recorded}, 0));
}

int sim_elapsed_ms(float *ms, void *start, void *end) {
    int code = sim_begin("elapsed_ms");
    if (code) return code;
    uint64_t elapsed_ns = ((sim_event *)end)->reached_at_ns - ((sim_event *)start)->reached_at_ns;
    *ms = (float)((double)elapsed_ns / NS_PER_MS);
    return sim_end(DRIVER_OK);
}

void *aimdo_sim_create_stream(void) {
    os_lock(&sim_lock);
    sim_stream *stream = start_stream();
    os_unlock(&sim_lock);
    return stream;
}

void aimdo_sim_delay_stream(void *stream, uint64_t delay_ns) {
    os_lock(&sim_lock);
    ((sim_stream *)stream)->delay_ns = delay_ns;
    os_unlock(&sim_lock);
}

int aimdo_sim_download(void *destination, uint64_t source, uint64_t size, void *stream) {
    os_lock(&sim_lock);
    sim_copy copy = {destination, (const void *)source, size, source, HOST_PAGEABLE};
    if (sim_classify_host(copy.source, size) == HOST_LOCKED)
        copy = (sim_copy){destination, copy.source, size, 0, HOST_LOCKED};
    if (sim_is_captured(stream)) return sim_end(sim_capture_copy(stream, copy));
    return sim_end(submit(stream, (task){.copy = copy}, 0));
}

int aimdo_sim_launch_graph(aimdo_sim_graph *graph, void *stream) {
    os_lock(&sim_lock);
    return sim_end(submit(stream, (task){.graph = graph}, 0));
}

void aimdo_sim_wait_for_stream(void *stream) {
    os_lock(&sim_lock);
    wait_until(end_of(stream));
    os_unlock(&sim_lock);
}

int sim_download(void *destination, uint64_t source, uint64_t size, void *stream) {
    int code = sim_begin("download");
    if (code) return code;
    sim_end(DRIVER_OK);
    return aimdo_sim_download(destination, source, size, stream);
}
