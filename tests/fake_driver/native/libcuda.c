/* A fake of NVIDIA's driver, over the simulator. */
#include <cuda.h>
#include <stdio.h>
#include <string.h>

#include "base/spans.h"
#include "fake_driver.h"

/* The header renames it to a version that CUDA 12 lacks. Drivers export both. */
#undef cuEventElapsedTime
#define API EXPORT CUresult CUDAAPI
#define RESULT(code) ((CUresult)(code))

static char contexts[2];
static _Thread_local CUcontext stack[16];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode capture_mode;
static _Atomic(CUstream) capturing;
static _Atomic(CUstream) branch; /* captures the body of a conditional node */

static bool is_current(void) {
    return depth && stack[depth - 1] == (CUcontext)&contexts[SIM_ORDINAL];
}

/* Other programs show only in NVML, so that a plugin has to ask both. */
uint64_t fake_budget_bytes(void) {
    return fake_driver.budget_bytes ? fake_driver.budget_bytes : fake_describe().capacity_bytes;
}

EXPORT int fake_thread_is_untouched(void) {
    return depth == 0 && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

/* ---- Devices and contexts ---- */

API cuInit(unsigned flags) { return RESULT(flags ? fake_violation() : 0); }

API cuDriverGetVersion(int *version) {
    *version = (int)fake_driver.version;
    return CUDA_SUCCESS;
}

API cuGetErrorString(CUresult code, const char **text) {
    *text = code == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "simulated failure";
    return CUDA_SUCCESS;
}

API cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal <= SIM_ORDINAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult copy_text(char *to, int size, const char *text, CUdevice device) {
    (void)snprintf(to, (size_t)size, "%s", device == SIM_ORDINAL ? text : "the other GPU");
    return CUDA_SUCCESS;
}

API cuDeviceGetName(char *name, int size, CUdevice device) {
    return copy_text(name, size, "Simulated GeForce", device);
}

API cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
    return copy_text(id, size, SIM_PCI_BUS_ID, device);
}

API cuDeviceGetLuid(char *luid, unsigned *node_mask, CUdevice device) {
    if (!ON_WINDOWS || fake_driver.tcc) return CUDA_ERROR_NOT_SUPPORTED;
    memcpy(luid, device == SIM_ORDINAL && !fake_driver.wrong_luid ? SIM_LUID : "stranger", 8);
    *node_mask = 1;
    return CUDA_SUCCESS;
}

API cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    (void)device;
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        *value = (int)fake_driver.integrated;
        break;
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
        *value = (int)fake_driver.locks_read_only;
        break;
    case CU_DEVICE_ATTRIBUTE_TCC_DRIVER:
        *value = (int)fake_driver.tcc;
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *value = 8;
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        *value = 9;
        break;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        *value = !fake_driver.no_virtual_memory;
        break;
    default:
        return RESULT(fake_violation());
    }
    return CUDA_SUCCESS;
}

API cuDeviceTotalMem(size_t *total, CUdevice device) {
    *total = device == SIM_ORDINAL ? fake_describe().capacity_bytes : 0;
    return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)&contexts[device];
    return RESULT(device == SIM_ORDINAL ? 0 : fake_violation());
}

API cuCtxGetCurrent(CUcontext *context) {
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

API cuCtxPushCurrent(CUcontext context) {
    stack[depth++] = context;
    sim_entered = is_current();
    return CUDA_SUCCESS;
}

API cuCtxPopCurrent(CUcontext *context) {
    if (!depth) return RESULT(fake_violation());
    *context = stack[--depth];
    sim_entered = is_current();
    return CUDA_SUCCESS;
}

API cuCtxGetDevice(CUdevice *device) {
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    *device = (CUdevice)((char *)stack[depth - 1] - contexts);
    return CUDA_SUCCESS;
}

API cuCtxSynchronize(void) { return RESULT(capturing ? fake_violation() : sim_synchronize()); }

/* ---- Memory ---- */

API cuMemGetInfo(size_t *free_bytes, size_t *total) {
    int code = sim_begin("free_bytes");
    if (code) return RESULT(code);
    *total = sim.capacity_bytes;
    /* Under WDDM it drifts, and misses other programs. */
    *free_bytes =
        ON_WINDOWS && !fake_driver.tcc ? *total - fake_driver.own_bytes : sim_free_bytes(0);
    return RESULT(sim_end(0));
}

static bool describes_ours(const CUmemAllocationProp *page) {
    return page->type == CU_MEM_ALLOCATION_TYPE_PINNED && page->location.id == SIM_ORDINAL &&
           page->location.type == CU_MEM_LOCATION_TYPE_DEVICE && !page->requestedHandleTypes;
}

API cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *page,
                                  CUmemAllocationGranularity_flags option) {
    (void)option;
    *size = SIM_PAGE_BYTES;
    return RESULT(describes_ours(page) ? 0 : fake_violation());
}

API cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                        unsigned long long flags) {
    return RESULT(alignment || hint || flags ? fake_violation()
                                             : sim_reserve(size, (uint64_t *)address));
}

API cuMemAddressFree(CUdeviceptr address, size_t size) {
    return RESULT(sim_unreserve(address, size));
}

/* Marks the handle of a page in RAM. The rest is its size. */
static const uint64_t HOST_PAGE = 1ULL << 62U;

static int create_on_host(uint64_t *handle, size_t size, const CUmemAllocationProp *page) {
    if (page->type != CU_MEM_ALLOCATION_TYPE_PINNED || page->location.id || size % SIM_PAGE_BYTES)
        return fake_violation();
    if (ON_WINDOWS) return CUDA_ERROR_NOT_SUPPORTED;
    if (fake_driver.version < 12020) return CUDA_ERROR_INVALID_VALUE;
    fake_driver.host_page_bytes += size;
    *handle = HOST_PAGE + size;
    return CUDA_SUCCESS;
}

static CUresult create(CUmemGenericAllocationHandle *handle, size_t size,
                       const CUmemAllocationProp *page, unsigned long long flags) {
    if (!flags && page->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA)
        return RESULT(create_on_host((uint64_t *)handle, size, page));
    if (flags || !describes_ours(page)) return RESULT(fake_violation());
    return RESULT(fake_create_page(size, (uint64_t *)handle));
}

API cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *page,
                unsigned long long flags) {
    return create(handle, size, page, flags);
}

API cuMemRelease(CUmemGenericAllocationHandle handle) {
    if (handle < HOST_PAGE) return RESULT(fake_release_page(handle));
    fake_driver.host_page_bytes -= handle - HOST_PAGE;
    return CUDA_SUCCESS;
}

API cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
             unsigned long long flags) {
    return RESULT(offset || flags ? fake_violation()
                                  : sim_map_page(address, size, handle % HOST_PAGE));
}

API cuMemUnmap(CUdeviceptr address, size_t size) { return RESULT(sim_unmap_page(address, size)); }

static CUresult set_access(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                           size_t count) {
    bool ours = count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                access->location.id == SIM_ORDINAL &&
                access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return RESULT(ours ? sim_enable_page(NULL, address, size) : fake_violation());
}

API cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    return set_access(address, size, access, count);
}

API cuMemAlloc(CUdeviceptr *address, size_t size) {
    return RESULT(fake_allocate_real(size, (uint64_t *)address));
}

API cuMemFree(CUdeviceptr address) { return RESULT(fake_free_real(address)); }

static CUresult allocate(CUdeviceptr *address, size_t size) {
    *address = sim_token_for(size);
    return RESULT(fake_allocate(size));
}

/* As a pool does before it refuses. */
static uint64_t take_the_rest(void) {
    uint64_t rest = fake_free_bytes();
    return fake_allocate(rest) ? 0 : rest;
}

/* What a capture allocates is a stack of addresses, which has no memory until the launch. */
static const CUdeviceptr GRAPH_BASE = 1ULL << 62U;
static CUdeviceptr graph_top = GRAPH_BASE;

static CUresult allocate_pooled(CUdeviceptr *address, size_t size, CUstream stream) {
    if (stream && stream == capturing) {
        *address = graph_top;
        graph_top += size;
        return CUDA_SUCCESS;
    }
    *address = sim_token_for(size);
    int code = fake_allocate_pooled(size);
    if (code == CUDA_ERROR_OUT_OF_MEMORY) fake_driver.pool_reserved_bytes += take_the_rest();
    return RESULT(code);
}

API cuMemPoolTrimTo(CUmemoryPool pool, size_t kept) {
    fake_free(fake_driver.pool_reserved_bytes - fake_driver.pool_used_bytes);
    fake_driver.pool_reserved_bytes = fake_driver.pool_used_bytes;
    return RESULT(pool && !kept && !capturing ? 0 : fake_violation());
}

static CUresult release(CUdeviceptr address) { return RESULT(fake_free_address(address, false)); }

static CUresult release_pooled(CUdeviceptr address, CUstream stream) {
    if (address < GRAPH_BASE || address >= graph_top)
        return RESULT(fake_free_address(address, true));
    if (!stream || stream != capturing) return CUDA_ERROR_INVALID_VALUE;
    graph_top = address;
    return CUDA_SUCCESS;
}

static CUresult allocate_per_thread(CUdeviceptr *address, size_t size, CUstream stream) {
    return allocate_pooled(address, size, stream ? stream : CU_STREAM_PER_THREAD);
}

static CUresult release_per_thread(CUdeviceptr address, CUstream stream) {
    return release_pooled(address, stream ? stream : CU_STREAM_PER_THREAD);
}

API cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    *pool = (CUmemoryPool)&fake_driver;
    return RESULT(device == SIM_ORDINAL ? 0 : fake_violation());
}

API cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    bool used = attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    *(uint64_t *)value = used ? fake_driver.pool_used_bytes : fake_driver.pool_reserved_bytes;
    return RESULT(
        pool && (used || attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) ? 0 : fake_violation());
}

/* Its header promises an address on the device only for memory that was locked with DEVICEMAP. */
static os_mutex mapped_lock;
static spans mapped;

static CUresult note_mapped(int code, unsigned is_mapped, void *address, size_t size,
                            bool registered) {
    os_lock(&mapped_lock);
    span *added = !code && is_mapped ? spans_add(&mapped, (uintptr_t)address, size) : NULL;
    if (added) added->tag = registered;
    os_unlock(&mapped_lock);
    return RESULT(code);
}

static CUresult note_unmapped(int (*release)(void *), void *address) {
    os_lock(&mapped_lock);
    int code = release(address);
    if (!code) spans_remove(&mapped, (uintptr_t)address);
    os_unlock(&mapped_lock);
    return RESULT(code);
}

API cuMemHostRegister(void *address, size_t size, unsigned flags) {
    unsigned is_mapped = flags & (unsigned)CU_MEMHOSTREGISTER_DEVICEMAP;
    if (flags - is_mapped == CU_MEMHOSTREGISTER_PORTABLE)
        return note_mapped(sim_lock_host(address, size), is_mapped, address, size, true);
    bool is_read_only =
        flags - is_mapped == CU_MEMHOSTREGISTER_PORTABLE + CU_MEMHOSTREGISTER_READ_ONLY;
    if (!is_read_only || !fake_driver.locks_read_only) return RESULT(fake_violation());
    return note_mapped(sim_lock_read_only(address, size), is_mapped, address, size, true);
}

API cuMemHostUnregister(void *address) { return note_unmapped(sim_unlock_host, address); }

API cuMemHostGetDevicePointer(CUdeviceptr *on_device, void *address, unsigned flags) {
    int code = flags ? fake_violation() : sim_locate_locked(address, (uint64_t *)on_device);
    os_lock(&mapped_lock);
    const span *found = spans_find(&mapped, (uintptr_t)address, 1);
    if (found && found->tag) *on_device += fake_driver.locked_offset;
    os_unlock(&mapped_lock);
    return code || found ? RESULT(code) : CUDA_ERROR_INVALID_VALUE;
}

API cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    if (flags && flags != CU_MEMHOSTALLOC_DEVICEMAP) return RESULT(fake_violation());
    int code = sim_allocate_locked(size, address);
    return note_mapped(code, flags, *address, size, false);
}

API cuMemFreeHost(void *address) { return note_unmapped(sim_free_locked, address); }

/* ---- Streams, events and captures ---- */

API cuMemcpyHtoDAsync(CUdeviceptr destination, const void *source, size_t size, CUstream stream) {
    return RESULT(sim_upload(destination, source, size, stream));
}

API cuMemcpyDtoHAsync(void *destination, CUdeviceptr source, size_t size, CUstream stream) {
    return RESULT(sim_download(destination, source, size, stream));
}

API cuStreamCreate(CUstream *stream, unsigned flags) {
    return RESULT(flags == CU_STREAM_NON_BLOCKING ? sim_create_stream((void **)stream)
                                                  : fake_violation());
}

API cuStreamSynchronize(CUstream stream) { return RESULT(sim_wait_for_stream(stream)); }

API cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    return RESULT(flags ? fake_violation() : sim_order_after_event(stream, event));
}

API cuEventCreate(CUevent *event, unsigned flags) {
    (void)flags;
    return RESULT(sim_create_event(EVENT_TIMED, (void **)event));
}

API cuEventDestroy(CUevent event) { return RESULT(sim_destroy_event(event)); }

API cuEventRecord(CUevent event, CUstream stream) {
    return RESULT(sim_record_event(event, stream));
}

API cuEventQuery(CUevent event) { return RESULT(sim_query_event(event)); }

API cuEventSynchronize(CUevent event) { return RESULT(sim_wait_for_event(event)); }

API cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    return RESULT(sim_elapsed_ms(ms, start, end));
}

API cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

API cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = stream && (stream == capturing || stream == branch) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                                  : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

static CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode) {
    (void)mode;
    if (stream == capturing) return CUDA_ERROR_ILLEGAL_STATE;
    capturing = stream;
    return CUDA_SUCCESS;
}

API cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *dependencies,
                                const CUgraphEdgeData *edges, size_t count,
                                CUstreamCaptureMode mode) {
    (void)graph;
    (void)mode;
    branch = stream;
    return RESULT(dependencies || edges || count ? fake_violation() : 0);
}

static CUresult end_capture(CUstream stream, CUgraph *graph) {
    *graph = NULL;
    _Atomic(CUstream) *ending = stream == branch ? &branch : &capturing;
    return RESULT(atomic_exchange(ending, NULL) == stream ? 0 : fake_violation());
}

/* A graph's handle is the number of bytes that its launch takes. One that fails keeps all that was
 * free. */
static CUresult launch_graph(CUgraphExec graph, CUstream stream) {
    (void)stream;
    int code = fake_allocate((uintptr_t)graph);
    if (code == CUDA_ERROR_OUT_OF_MEMORY) (void)take_the_rest();
    return RESULT(code);
}

/* As in the real driver, these are not the addresses of the exports. */
API cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                     CUdriverProcAddressQueryResult *status) {
    static const struct {
        const char *name;
        os_function legacy, per_thread;
    } ENTRIES[] = {
        {"cuMemAlloc", (os_function)allocate, NULL},
        {"cuMemAllocAsync", (os_function)allocate_pooled, (os_function)allocate_per_thread},
        {"cuMemFree", (os_function)release, NULL},
        {"cuMemFreeAsync", (os_function)release_pooled, (os_function)release_per_thread},
        {"cuMemCreate", (os_function)create, NULL},
        {"cuMemSetAccess", (os_function)set_access, NULL},
        {"cuStreamBeginCapture", (os_function)begin_capture, NULL},
        {"cuStreamEndCapture", (os_function)end_capture, NULL},
        {"cuGraphLaunch", (os_function)launch_graph, NULL},
    };
    (void)status;
    bool legacy = flags == CU_GET_PROC_ADDRESS_LEGACY_STREAM;
    if (version < 11020 || !(legacy || flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM))
        return RESULT(fake_violation());
    for (size_t i = 0; i < sizeof ENTRIES / sizeof *ENTRIES; i++) {
        if (strcmp(ENTRIES[i].name, name) != 0) continue;
        *function = (void *)(legacy ? ENTRIES[i].legacy : ENTRIES[i].per_thread);
        return RESULT(*function ? 0 : fake_violation());
    }
    return CUDA_ERROR_NOT_FOUND;
}
