/* Stands for the CUDA runtime, which looks up all that it needs at its first call. */
#include "cuda_client.h"

static __typeof__(cuMemAlloc) *volatile allocate;
static __typeof__(cuMemAllocAsync) *volatile allocate_pooled;
static __typeof__(cuStreamBeginCapture) *volatile begin_capture;
static __typeof__(cuStreamEndCapture) *volatile end_capture;

EXPORT void torch_init(void) {
    LOOK_UP(allocate, "cuMemAlloc");
    LOOK_UP(allocate_pooled, "cuMemAllocAsync");
    LOOK_UP(begin_capture, "cuStreamBeginCapture");
    LOOK_UP(end_capture, "cuStreamEndCapture");
}

EXPORT int torch_malloc(uint64_t size) {
    CUdeviceptr address = 0;
    IN_CONTEXT(allocate(&address, size));
}

EXPORT int torch_malloc_async(uint64_t size) {
    CUdeviceptr address = 0;
    IN_CONTEXT(allocate_pooled(&address, size, NULL));
}

EXPORT int torch_begin_capture(CUstream stream) {
    IN_CONTEXT(begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

EXPORT int torch_end_capture(CUstream stream) {
    CUgraph graph = NULL;
    IN_CONTEXT(end_capture(stream, &graph));
}
