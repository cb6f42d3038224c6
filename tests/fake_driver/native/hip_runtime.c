/* Errors, devices, host memory, streams and captures. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/spans.h"
#include "fake_hip.h"

static _Thread_local hipError_t last_error;
static _Thread_local int current_device;
static _Thread_local hipStreamCaptureMode capture_mode;
static _Atomic(hipStream_t) capturing, blocking_stream;
static atomic_bool capture_invalidated;
/* A stream whose capture has ended in an error keeps its status. */
static _Atomic(hipStream_t) stuck;
static _Atomic(hipStreamCaptureStatus) stuck_status;

bool plugin_is_calling(void) { return capture_mode == hipStreamCaptureModeRelaxed; }

bool is_switched_off(const char *variable) {
    const char *setting = getenv(variable); /* NOLINT(concurrency-mt-unsafe) */
    return setting && strcmp(setting, "0") == 0;
}

void any_device_will_do(bool now) { sim_entered = now || current_device == SIM_ORDINAL; }

/* Other programs show only here, so that a plugin has to ask DXGI. */
uint64_t fake_budget_bytes(void) {
    os_lock(&sim_lock);
    uint64_t room = sim_free_bytes(0) + fake_driver.own_bytes;
    os_unlock(&sim_lock);
    return fake_driver.budget_bytes && fake_driver.budget_bytes < room ? fake_driver.budget_bytes
                                                                       : room;
}

EXPORT int fake_thread_is_untouched(void) {
    return !last_error && current_device == 0 && capture_mode == hipStreamCaptureModeGlobal;
}

hipError_t answer(int code) {
    if (last_error) fake_violation();
    /* HIP 6 keeps the result of every call, be it success or "not ready". */
    if (release_is(0, 699) || (code != hipSuccess && code != hipErrorNotReady))
        last_error = (hipError_t)code;
    return (hipError_t)code;
}

API hipGetLastError(void) {
    hipError_t code = last_error;
    last_error = hipSuccess;
    return code;
}

API hipDrvGetErrorString(hipError_t code, const char **text) {
    *text = code == hipErrorOutOfMemory ? "out of memory" : "simulated failure";
    return answer(0);
}

/* ---- Devices ---- */

API hipInit(unsigned flags) { return answer(flags ? fake_violation() : 0); }

API hipRuntimeGetVersion(int *version) {
    *version = (int)fake_driver.version;
    return answer(0);
}

API hipGetDeviceCount(int *count) {
    *count = fake_driver.other_gpu_hidden ? 1 : 2;
    return answer(0);
}

API hipGetDevice(int *device) {
    *device = current_device;
    return answer(0);
}

API hipSetDevice(int device) {
    if (device < 0 || device > SIM_ORDINAL) return answer(hipErrorInvalidDevice);
    current_device = device;
    sim_entered = device == SIM_ORDINAL;
    return answer(0);
}

#ifndef WITHOUT_R0600
API hipGetDevicePropertiesR0600(hipDeviceProp_tR0600 *properties, int device) {
    if (device != SIM_ORDINAL) return answer(hipErrorInvalidDevice);
    memset(properties, 0, sizeof *properties);
    (void)snprintf(properties->name, sizeof properties->name, "Simulated Radeon");
    (void)snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "gfx%x:xnack-",
                   (unsigned)fake_driver.gfx);
    if (ON_WINDOWS) memcpy(properties->luid, fake_driver.wrong_luid ? "stranger" : SIM_LUID, 8);
    /* The GPU's place among all of AMD's, and not a node of its adapter. */
    properties->luidDeviceNodeMask = ON_WINDOWS ? 1U << (unsigned)SIM_ORDINAL : 0;
    properties->totalGlobalMem = fake_describe().capacity_bytes;
    properties->integrated = (int)fake_driver.integrated;
    return answer(0);
}
#endif

/* The old layout, which has the memory where the new one has the UUID. */
#undef hipGetDeviceProperties
API hipGetDeviceProperties(char *properties, int device) {
    (void)device;
    memset(properties, 0, 792);
    uint64_t total = fake_describe().capacity_bytes;
    memcpy(properties + 256, &total, sizeof total);
    return answer(0);
}

API hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    if (device != SIM_ORDINAL) return answer(hipErrorInvalidDevice);
    if (attribute == hipDeviceAttributeVirtualMemoryManagementSupported)
        *value = !fake_driver.no_virtual_memory;
    else /* so that asking by CUDA's number gets the wrong answer */
        *value = (attribute == hipDeviceAttributeIntegrated) == (fake_driver.integrated != 0);
    return answer(0);
}

API hipDeviceGetPCIBusId(char *id, int size, int device) {
    (void)snprintf(id, (size_t)size, "%s", device == SIM_ORDINAL ? SIM_PCI_BUS_ID : "");
    return answer(0);
}

/* ---- Captures ---- */

static int break_capture(void) {
    capture_invalidated = true;
    return hipErrorStreamCaptureUnsupported;
}

static bool locking_breaks_capture(void) {
    return capturing && !(is_well_known() && capture_mode == hipStreamCaptureModeRelaxed);
}

API hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    hipStreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return answer(0);
}

API hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    (void)mode;
    if (stuck == stream) stuck = NULL;
    capturing = stream;
    return answer(0);
}

API hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    *graph = NULL;
    if (stream != stuck) {
        if (atomic_exchange(&capturing, NULL) != stream) return answer(fake_violation());
        bool invalidated = atomic_exchange(&capture_invalidated, false);
        if (!invalidated && !fake_driver.unjoined) return answer(0);
        stuck_status =
            invalidated ? hipStreamCaptureStatusInvalidated : hipStreamCaptureStatusActive;
        stuck = stream;
    }
    return answer(stuck_status == hipStreamCaptureStatusActive ? hipErrorStreamCaptureUnjoined
                                                               : hipErrorStreamCaptureInvalidated);
}

API hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
    if (!stream && capturing && (capturing == blocking_stream || !is_well_known()))
        return answer(hipErrorStreamCaptureImplicit);
    *status =
        stream && stream == capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    if (stream && stream == stuck) *status = stuck_status;
    return answer(0);
}

/* Whatever the thread's mode. */
API hipDeviceSynchronize(void) {
    if (capturing) return answer(break_capture());
    await_any_kernel();
    return answer(sim_synchronize());
}

/* ---- Host memory ---- */

static sim_host_kind classify(const void *address, size_t size) {
    os_lock(&sim_lock);
    sim_host_kind kind = sim_classify_host(address, size);
    os_unlock(&sim_lock);
    return kind;
}

static os_mutex lock;
static spans registered, non_coherent;

static uint64_t start_of_registration(const void *address) {
    os_lock(&lock);
    const span *found = spans_find(&registered, (uintptr_t)address, 1);
    uint64_t start = found ? found->address : 0;
    os_unlock(&lock);
    return start;
}

API hipHostRegister(void *address, size_t size, unsigned flags) {
    if (locking_breaks_capture()) return answer(break_capture());
    if (flags != hipHostRegisterPortable) return answer(fake_violation());
    int code = sim_lock_host(address, size);
    os_lock(&lock);
    if (!code) spans_add(&registered, (uintptr_t)address, size);
    os_unlock(&lock);
    if (code != SIM_ALREADY_LOCKED) return answer(code ? hipErrorInvalidValue : 0);
    fake_violation();
    return answer(0);
}

API hipHostUnregister(void *address) {
    if (locking_breaks_capture()) return answer(break_capture());
    uint64_t start = start_of_registration(address);
    /* The real one aborts. */
    if (start && start != (uintptr_t)address) return answer(fake_violation());
    await_any_kernel();
    os_lock(&lock);
    int code = sim_unlock_host(address);
    if (!code) spans_remove(&registered, start);
    os_unlock(&lock);
    return answer(code);
}

API hipHostGetDevicePointer(void **on_device, void *address, unsigned flags) {
    /* That is as under a kernel with no shared virtual memory. */
    bool differs = start_of_registration(address) && is_switched_off("HSA_USE_SVM");
    *on_device = (void *)((uintptr_t)address | (differs ? REGISTERED_BIT : 0));
    return answer(flags || classify(address, 1) == HOST_PAGEABLE ? hipErrorInvalidValue : 0);
}

API hipHostMalloc(void **address, size_t size, unsigned flags) {
    if (locking_breaks_capture()) return answer(break_capture());
    if (flags && flags != hipHostMallocNonCoherent) return answer(fake_violation());
    os_lock(&lock);
    int code = sim_allocate_locked(size, address);
    if (!code && flags && spans_add(&non_coherent, (uintptr_t)*address, size))
        fake_driver.non_coherent_bytes += size;
    os_unlock(&lock);
    return answer(code);
}

API hipHostFree(void *address) {
    if (locking_breaks_capture()) return answer(break_capture());
    await_any_kernel();
    os_lock(&lock);
    int code = sim_free_locked(address);
    if (!code) fake_driver.non_coherent_bytes -= spans_remove(&non_coherent, (uintptr_t)address);
    os_unlock(&lock);
    return answer(code);
}

/* ---- Streams and events ---- */

API hipMemcpyHtoDAsync(hipDeviceptr_t destination, const void *source, size_t size,
                       hipStream_t stream) {
    if (loses_writes(destination)) return answer(0);
    bool pageable = classify(source, size) == HOST_PAGEABLE;
    int code = sim_upload(memory_behind(destination), source, size, stream);
    /* HIP 7.2 has a buffer for small ones. They count all the same, since they block HIP 6. */
    fake_driver.blocking_uploads += pageable;
    if (pageable && (size > MIB || ON_WINDOWS || !release_is(702, 702))) {
        await_kernel_on(stream);
        aimdo_sim_wait_for_stream(stream);
    }
    return answer(code);
}

API hipMemcpyDtoHAsync(void *destination, hipDeviceptr_t source, size_t size, hipStream_t stream) {
    return answer(sim_download(destination, memory_behind(source), size, stream));
}

API hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    bool blocking = flags != hipStreamNonBlocking;
    if (blocking && plugin_is_calling()) return answer(fake_violation());
    int code = sim_create_stream((void **)stream);
    if (!code && blocking) blocking_stream = *stream;
    return answer(code);
}

API hipStreamSynchronize(hipStream_t stream) {
    await_kernel_on(stream);
    return answer(sim_wait_for_stream(stream));
}

API hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    return answer(flags ? fake_violation() : sim_order_after_event(stream, event));
}

API hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    (void)flags;
    return answer(sim_create_event(EVENT_TIMED, (void **)event));
}

API hipEventDestroy(hipEvent_t event) { return answer(sim_destroy_event(event)); }

API hipEventRecord(hipEvent_t event, hipStream_t stream) {
    note_event(event, stream);
    return answer(sim_record_event(event, stream));
}

API hipEventQuery(hipEvent_t event) {
    return answer(follows_kernel(event) ? hipErrorNotReady : sim_query_event(event));
}

API hipEventSynchronize(hipEvent_t event) {
    if (follows_kernel(event)) await_any_kernel();
    return answer(sim_wait_for_event(event));
}

API hipEventElapsedTime(float *ms, hipEvent_t start, hipEvent_t end) {
    return answer(sim_elapsed_ms(ms, start, end));
}
