/* Stands for the CUDA runtime, which looks up all that it needs at its first call. */
#include "cuda_client.h"

static __typeof__(cuMemAlloc) *volatile allocate;
static __typeof__(cuMemAllocAsync) *volatile allocate_pooled;
static __typeof__(cuMemAllocAsync) *volatile allocate_per_thread;
static __typeof__(cuMemFree) *volatile release;
static __typeof__(cuMemFreeAsync) *volatile release_pooled;
static __typeof__(cuMemFreeAsync) *volatile release_per_thread;
static __typeof__(cuStreamBeginCapture) *volatile begin_capture;
static __typeof__(cuStreamEndCapture) *volatile end_capture;
static __typeof__(cuGraphLaunch) *volatile launch_graph;

EXPORT void torch_init(void) {
    LOOK_UP(allocate, "cuMemAlloc");
    LOOK_UP(allocate_pooled, "cuMemAllocAsync");
    LOOK_UP_PER_THREAD(allocate_per_thread, "cuMemAllocAsync");
    LOOK_UP(release, "cuMemFree");
    LOOK_UP(release_pooled, "cuMemFreeAsync");
    LOOK_UP_PER_THREAD(release_per_thread, "cuMemFreeAsync");
    LOOK_UP(begin_capture, "cuStreamBeginCapture");
    LOOK_UP(end_capture, "cuStreamEndCapture");
    LOOK_UP(launch_graph, "cuGraphLaunch");
}

EXPORT int torch_malloc(uint64_t size) {
    CUdeviceptr address = 0;
    IN_CONTEXT(allocate(&address, size));
}

EXPORT int torch_malloc_async(uint64_t size) {
    CUdeviceptr address = 0;
    IN_CONTEXT(allocate_pooled(&address, size, NULL));
}

/* `ordered` is 2 for the form that has a default stream for each thread. */
EXPORT int torch_allocate(CUdeviceptr *address, uint64_t size, int ordered, CUstream stream) {
    __typeof__(cuMemAllocAsync) *in_order = ordered == 2 ? allocate_per_thread : allocate_pooled;
    IN_CONTEXT(ordered ? in_order(address, size, stream) : allocate(address, size));
}

EXPORT int torch_free(CUdeviceptr address, int ordered, CUstream stream) {
    __typeof__(cuMemFreeAsync) *in_order = ordered == 2 ? release_per_thread : release_pooled;
    IN_CONTEXT(ordered ? in_order(address, stream) : release(address));
}

EXPORT int torch_begin_capture(CUstream stream) {
    IN_CONTEXT(begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

/* As for the body of a torch.cond, during a capture. It ends as any other does. */
EXPORT int torch_begin_branch(CUstream stream) {
    IN_CONTEXT(
        cuStreamBeginCaptureToGraph(stream, NULL, NULL, NULL, 0, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

EXPORT int torch_end_capture(CUstream stream) {
    CUgraph graph = NULL;
    IN_CONTEXT(end_capture(stream, &graph));
}

EXPORT int torch_launch_graph(CUgraphExec graph) { IN_CONTEXT(launch_graph(graph, NULL)); }
