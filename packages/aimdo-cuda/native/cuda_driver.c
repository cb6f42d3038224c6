/* The driver table for the CUDA driver API. */
#include <stdio.h>

#include "cuda_api.h"
#include "device/device.h"

#ifdef _WIN32
#define DRIVER_LIBRARY "nvcuda.dll"
static const bool ON_WINDOWS = true;
#else
#define DRIVER_LIBRARY "libcuda.so.1"
static const bool ON_WINDOWS = false;
#endif

/* Codes of our own, where the driver has none. */
enum { NOT_LOADED = -1, TOO_OLD = -2 };

cuda_api cuda;
static void *library;
static void *nvml_gpus[MAX_DEVICES];

static int bind_library(void) {
    static bool bound;
    if (bound) return DRIVER_OK;
    library = os_loaded_library(DRIVER_LIBRARY);
    if (!library) return NOT_LOADED;
    unsigned missing = 0;
#define BIND_FUNCTION(name, ...)                                                                   \
    cuda.name = (int (*)(__VA_ARGS__))os_symbol(library, #name);                                   \
    missing += !cuda.name;
    CUDA_FUNCTIONS(BIND_FUNCTION)
    bound = missing == 0;
    return bound ? DRIVER_OK : TOO_OLD;
}

static const char *describe(int code) {
    if (code == NOT_LOADED) return "torch has not loaded " DRIVER_LIBRARY;
    if (code == TOO_OLD) return "the NVIDIA driver is older than CUDA 12; update it";
    const char *text = NULL;
    return cuda.cuGetErrorString(code, &text) == DRIVER_OK && text ? text : "unknown error";
}

static cu_allocation page_properties(const driver_device *device) {
    return (cu_allocation){.type = CU_ALLOCATION_PINNED,
                           .location_type = CU_LOCATION_DEVICE,
                           .location_id = device->ordinal};
}

static int attribute(int name, int id) {
    int value = 0;
    return cuda.cuDeviceGetAttribute(&value, name, id) == DRIVER_OK ? value : 0;
}

/* On an integrated GPU under Linux, the driver counts the page cache as taken. */
static bool follows_ram(const driver_device *device) { return device->integrated && !ON_WINDOWS; }

/* None of this is needed to run, so a failure leaves a blank. */
static void identify(driver_device *device, int id) {
    device->runtime = library;
    cuda.cuDriverGetVersion(&device->runtime_version);
    cuda.cuDeviceGetName(device->name, sizeof device->name - 1, id);
    cuda.cuDeviceGetPCIBusId(device->id.pci_bus_id, sizeof device->id.pci_bus_id - 1, id);
    (void)snprintf(device->architecture, sizeof device->architecture, "sm_%d%d",
                   attribute(CU_ATTRIBUTE_CAPABILITY_MAJOR, id),
                   attribute(CU_ATTRIBUTE_CAPABILITY_MINOR, id));
    device->integrated = attribute(CU_ATTRIBUTE_INTEGRATED, id);
    device->compute_only = attribute(CU_ATTRIBUTE_TCC_DRIVER, id);
    device->locks_read_only = attribute(CU_ATTRIBUTE_READ_ONLY_LOCKS, id);
    device->free_source = follows_ram(device) ? "system RAM" : "cuMemGetInfo";
    if (!ON_WINDOWS || device->compute_only) return;

    cu_get_luid get_luid = (cu_get_luid)os_symbol(library, "cuDeviceGetLuid");
    if (get_luid) get_luid(device->id.luid, &device->id.node_mask, id);
    nvml_gpus[device->ordinal] = nvml_open(device->id.pci_bus_id);
    if (nvml_gpus[device->ordinal]) device->free_source = "NVML";
}

static int open_device(driver_device *device) {
    cu_allocation properties = page_properties(device);
    int id = 0;
    size_t total = 0;
    size_t granularity = 0;
    int code = bind_library();
    if (!code) code = cuda.cuInit(0);
    if (!code) code = cuda.cuDeviceGet(&id, device->ordinal);
    if (!code) code = cuda.cuDeviceTotalMem_v2(&total, id);
    device->virtual_memory =
        !code && attribute(CU_ATTRIBUTE_VMM_SUPPORTED, id) &&
        !cuda.cuMemGetAllocationGranularity(&granularity, &properties, CU_GRANULARITY_RECOMMENDED);
    if (!code) code = cuda.cuDevicePrimaryCtxRetain(&device->context, id);
    device->total_bytes = total;
    device->granularity_bytes = granularity;
    if (!code) identify(device, id);
    return code;
}

enum { SAVED_PUSHED, SAVED_CAPTURE_MODE };

static void enter(const driver_device *device, driver_scope *scope) {
    void *current = NULL;
    cuda.cuCtxGetCurrent(&current);
    scope->saved[SAVED_PUSHED] =
        current != device->context && cuda.cuCtxPushCurrent_v2(device->context) == DRIVER_OK;
    scope->saved[SAVED_CAPTURE_MODE] = CU_CAPTURE_MODE_RELAXED;
    cuda.cuThreadExchangeStreamCaptureMode(&scope->saved[SAVED_CAPTURE_MODE]);
}

static void leave(const driver_device *device, const driver_scope *scope) {
    (void)device;
    int mode = scope->saved[SAVED_CAPTURE_MODE];
    void *context = NULL;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    if (scope->saved[SAVED_PUSHED]) cuda.cuCtxPopCurrent_v2(&context);
}

static int free_bytes(const driver_device *device, uint64_t *bytes) {
    if (follows_ram(device)) {
        *bytes = os_available_ram_bytes();
        return DRIVER_OK;
    }
    if (nvml_free_bytes(nvml_gpus[device->ordinal], bytes)) return DRIVER_OK;
    size_t available = 0;
    size_t total = 0;
    int code = cuda.cuMemGetInfo_v2(&available, &total);
    *bytes = available;
    return code;
}

static int synchronize(void) { return cuda.cuCtxSynchronize(); }

static int reserve(uint64_t size, uint64_t *address) {
    return cuda.cuMemAddressReserve(address, size, 0, 0, 0);
}

static int unreserve(uint64_t address, uint64_t size) {
    return cuda.cuMemAddressFree(address, size);
}

static int create_page(const driver_device *device, uint64_t size, uint64_t *handle) {
    cu_allocation properties = page_properties(device);
    return cuda.cuMemCreate(handle, size, &properties, 0);
}

static int release_page(uint64_t handle) { return cuda.cuMemRelease(handle); }

static int map_page(uint64_t address, uint64_t size, uint64_t handle) {
    return cuda.cuMemMap(address, size, 0, handle, 0);
}

static int unmap_page(uint64_t address, uint64_t size) { return cuda.cuMemUnmap(address, size); }

static int enable_page(const driver_device *device, uint64_t address, uint64_t size) {
    cu_access access = {CU_LOCATION_DEVICE, device->ordinal, CU_ACCESS_READ_WRITE};
    return cuda.cuMemSetAccess(address, size, &access, 1);
}

static int allocate(uint64_t size, uint64_t *address) { return cuda.cuMemAlloc_v2(address, size); }

static int free_allocation(uint64_t address) { return cuda.cuMemFree_v2(address); }

static int lock_host(void *address, uint64_t size) {
    return cuda.cuMemHostRegister_v2(address, size, CU_HOST_PORTABLE + CU_HOST_MAPPED);
}

static int lock_read_only(void *address, uint64_t size) {
    return cuda.cuMemHostRegister_v2(address, size,
                                     CU_HOST_PORTABLE | CU_HOST_MAPPED | CU_HOST_READ_ONLY);
}

static int locate_locked(void *address, uint64_t *on_device) {
    return cuda.cuMemHostGetDevicePointer_v2(on_device, address, 0);
}

static int unlock_host(void *address) { return cuda.cuMemHostUnregister(address); }

static int allocate_locked(uint64_t size, void **address) {
    return cuda.cuMemHostAlloc(address, size, CU_HOST_MAPPED);
}

static int free_locked(void *address) { return cuda.cuMemFreeHost(address); }

static int create_stream(void **stream) {
    return cuda.cuStreamCreate(stream, CU_STREAM_INDEPENDENT);
}

static int wait_for_stream(void *stream) { return cuda.cuStreamSynchronize(stream); }

static bool is_capturing(void *stream) {
    int status = 0;
    return cuda.cuStreamIsCapturing(stream, &status) == DRIVER_OK && status != 0;
}

static int upload(uint64_t destination, const void *source, uint64_t size, void *stream) {
    return cuda.cuMemcpyHtoDAsync_v2(destination, source, size, stream);
}

static int download(void *destination, uint64_t source, uint64_t size, void *stream) {
    return cuda.cuMemcpyDtoHAsync_v2(destination, source, size, stream);
}

static int create_event(driver_event_kind kind, void **event) {
    static const unsigned FLAGS[] = {
        [EVENT_ORDERS_STREAMS] = CU_EVENT_UNTIMED,
        [EVENT_BLOCKS_THREAD] = CU_EVENT_UNTIMED + CU_EVENT_BLOCKS,
        [EVENT_TIMED] = 0,
    };
    return cuda.cuEventCreate(event, FLAGS[kind]);
}

static int destroy_event(void *event) { return cuda.cuEventDestroy_v2(event); }

static int record_event(void *event, void *stream) { return cuda.cuEventRecord(event, stream); }

static int query_event(void *event) { return cuda.cuEventQuery(event); }

static int wait_for_event(void *event) { return cuda.cuEventSynchronize(event); }

static int order_after_event(void *stream, void *event) {
    return cuda.cuStreamWaitEvent(stream, event, 0);
}

static int elapsed_ms(float *ms, void *start, void *end) {
    return cuda.cuEventElapsedTime(ms, start, end);
}

const driver_table driver = {
    .open = open_device,
    .describe = describe,
    .install_hooks = cuda_install_hooks,
    .enter = enter,
    .leave = leave,
    .free_bytes = free_bytes,
    .synchronize = synchronize,
    .reserve = reserve,
    .unreserve = unreserve,
    .create_page = create_page,
    .release_page = release_page,
    .map_page = map_page,
    .unmap_page = unmap_page,
    .enable_page = enable_page,
    .allocate = allocate,
    .free = free_allocation,
    .lock_host = lock_host,
    .unlock_host = unlock_host,
    .allocate_locked = allocate_locked,
    .free_locked = free_locked,
    .locate_locked = locate_locked,
    .lock_read_only = lock_read_only,
    .create_stream = create_stream,
    .wait_for_stream = wait_for_stream,
    .is_capturing = is_capturing,
    .upload = upload,
    .download = download,
    .create_event = create_event,
    .destroy_event = destroy_event,
    .record_event = record_event,
    .query_event = query_event,
    .wait_for_event = wait_for_event,
    .order_after_event = order_after_event,
    .elapsed_ms = elapsed_ms,
};
