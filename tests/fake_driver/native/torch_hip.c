/* Stands for torch's graph captures on ROCm. Its import entries are read-only. */
#include "fake_hip.h"

EXPORT int torch_begin_capture(hipStream_t stream) {
    return (int)hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal);
}

EXPORT int torch_keep_capture(hipStream_t stream, hipGraph_t *graph) {
    return (int)hipStreamEndCapture(stream, graph);
}

EXPORT int torch_end_capture(hipStream_t stream) {
    hipGraph_t graph = NULL;
    return torch_keep_capture(stream, &graph);
}
