/* The driver table for HIP. */
#include <string.h>

#include "hip_api.h"

#ifdef _WIN32
#define TORCH_LIBRARY "c10_hip.dll"
static const char *const RUNTIMES[] = {"amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll", NULL};
#else
#define TORCH_LIBRARY "libc10_hip.so"
static const char *const RUNTIMES[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                                       NULL};
#endif

/* On gfx1201 under ROCm 7.2.1, fresh mappings lose writes for up to 2 ms, and no synchronisation
 * helps. Its sibling gfx1200 is taken to do the same. */
#define UNSETTLED_FAMILY "gfx120"
#define SETTLE_NS 3000000U

/* Codes of our own, where the runtime has none. */
enum { NOT_LOADED = -1, TOO_OLD = -2 };

hip_api hip;

static int bind_library(void) {
    if (hip.library) return DRIVER_OK;
    /* Only the copy that torch uses will do, and a display driver brings another. */
    void *library = os_library_behind(TORCH_LIBRARY, "hipMalloc");
    for (const char *const *name = RUNTIMES; *name && !library; name++)
        library = os_loaded_library(*name);
    if (!library) return NOT_LOADED;
    unsigned missing = 0;
#define BIND_FUNCTION(name, ...)                                                                   \
    hip.name = (int (*)(__VA_ARGS__))os_symbol(library, #name);                                    \
    missing += !hip.name;
    HIP_FUNCTIONS(BIND_FUNCTION)
    if (missing) return TOO_OLD;
    cleared(hip.hipRuntimeGetVersion(&hip.version));
    hip.library = library;
    return DRIVER_OK;
}

static const char *describe(int code) {
    if (code == NOT_LOADED) return "torch has not loaded HIP; install a ROCm build of torch";
    if (code == TOO_OLD) return "torch's HIP is older than ROCm 6.2; update torch";
    if (code == DRIVER_NO_ADDRESSES) return "HIP on Windows has few of them, and all are used up";
    const char *text = NULL;
    return !cleared(hip.hipDrvGetErrorString(code, &text)) && text ? text : "unknown error";
}

static hip_allocation page_properties(const driver_device *device) {
    return (hip_allocation){.type = HIP_ALLOCATION_PINNED,
                            .location_type = HIP_LOCATION_DEVICE,
                            .location_id = device->ordinal};
}

/* A GPU with no unique id has "XX" for its UUID. */
static int locate(int ordinal, os_adapter_id *id) {
    int code = bind_library();
    if (code) return code;
    return cleared(hip.hipDeviceGetPCIBusId(id->pci_bus_id, sizeof id->pci_bus_id - 1, ordinal));
}

static void identify(driver_device *device, const hip_properties *properties) {
    device->runtime = hip.library;
    device->runtime_version = hip.version;
    device->free_source = "hipMemGetInfo";
    device->total_bytes = properties->total_bytes;
    memcpy(device->name, properties->name, sizeof device->name - 1);
    /* Features follow a colon: "gfx942:sramecc+:xnack-". */
    memcpy(device->architecture, properties->architecture, sizeof device->architecture - 1);
    device->architecture[strcspn(device->architecture, ":")] = 0;
    if (strncmp(device->architecture, UNSETTLED_FAMILY, strlen(UNSETTLED_FAMILY)) == 0)
        device->settle_ns = SETTLE_NS;

    os_adapter_id *id = &device->id;
    /* Not the node mask: it gives the GPU's place among all of AMD's, and no node of an adapter. */
    memcpy(id->luid, properties->luid, sizeof id->luid);
    locate(device->ordinal, id);
}

static int open_device(driver_device *device) {
    hip_allocation page = page_properties(device);
    hip_properties properties = {0};
    int id = device->ordinal;
    int supported = 0;
    int integrated = 0;
    size_t granularity = 0;
    int code = bind_library();
    if (code) return code;
    code = hip.hipInit(0);
    if (!code) code = hip.hipGetDevicePropertiesR0600(&properties, id);
    if (!code) code = hip.hipDeviceGetAttribute(&integrated, HIP_ATTRIBUTE_INTEGRATED, id);
    if (code) return cleared(code);
    device->virtual_memory =
        !cleared(hip.hipDeviceGetAttribute(&supported, HIP_ATTRIBUTE_VMM_SUPPORTED, id)) &&
        supported &&
        !cleared(
            hip.hipMemGetAllocationGranularity(&granularity, &page, HIP_GRANULARITY_RECOMMENDED));
    device->granularity_bytes = granularity;
    device->integrated = integrated != 0;
    identify(device, &properties);
    /* Physical memory draws on the same address space. */
    hip_count_addresses(device->total_bytes);
    hip_survey_machine(device);
    return DRIVER_OK;
}

enum { SAVED_DEVICE, SAVED_CAPTURE_MODE };

/* A new thread starts on device 0, and several calls use the current device whatever they are
 * told: hipMemCreate, hipMemUnmap and hipMemGetInfo among them. */
static void enter(const driver_device *device, driver_scope *scope) {
    int *previous = &scope->saved[SAVED_DEVICE];
    if (cleared(hip.hipGetDevice(previous))) *previous = -1;
    if (*previous != device->ordinal) cleared(hip.hipSetDevice(device->ordinal));
    scope->saved[SAVED_CAPTURE_MODE] = HIP_CAPTURE_MODE_RELAXED;
    cleared(hip.hipThreadExchangeStreamCaptureMode(&scope->saved[SAVED_CAPTURE_MODE]));
}

static void leave(const driver_device *device, const driver_scope *scope) {
    int mode = scope->saved[SAVED_CAPTURE_MODE];
    int previous = scope->saved[SAVED_DEVICE];
    cleared(hip.hipThreadExchangeStreamCaptureMode(&mode));
    if (previous >= 0 && previous != device->ordinal) cleared(hip.hipSetDevice(previous));
}

static int free_bytes(const driver_device *device, uint64_t *bytes) {
    size_t available = 0;
    size_t total = 0;
    int code = cleared(hip.hipMemGetInfo(&available, &total));
    if (code == DRIVER_OK) *bytes = hip_truly_free_bytes(device, available);
    return code;
}

static int synchronize(void) { return cleared(hip.hipDeviceSynchronize()); }

static int create_page(const driver_device *device, uint64_t size, uint64_t *handle) {
    hip_allocation properties = page_properties(device);
    return cleared(hip.hipMemCreate(handle, size, &properties, 0));
}

static int release_page(uint64_t handle) { return cleared(hip.hipMemRelease(handle)); }

static int map_page(uint64_t address, uint64_t size, uint64_t handle) {
    return cleared(hip.hipMemMap(address, size, 0, handle, 0));
}

/* Before HIP 7.14, a mapping is a command on the default stream, which the caller waits for. */
static bool maps_would_wait(void) {
    return hip.version < HIP_RELEASE(7, 14) &&
           cleared(hip.hipStreamQuery(NULL)) == DRIVER_NOT_READY;
}

static int allocate(uint64_t size, uint64_t *address) {
    return cleared(hip.hipMalloc((void **)address, size));
}

static int free_allocation(uint64_t address) { return cleared(hip.hipFree((void *)address)); }

static int create_stream(void **stream) {
    return cleared(hip.hipStreamCreateWithFlags(stream, HIP_STREAM_NON_BLOCKING));
}

static int wait_for_stream(void *stream) { return cleared(hip.hipStreamSynchronize(stream)); }

static bool is_capturing(void *stream) {
    int status = 0;
    int code = cleared(hip.hipStreamIsCapturing(stream, &status));
    /* The default stream says so with an error. */
    return code == HIP_IMPLICIT_CAPTURE || (code == DRIVER_OK && status != 0);
}

static int upload(uint64_t destination, const void *source, uint64_t size, void *stream) {
    return cleared(hip.hipMemcpyHtoDAsync(destination, source, size, stream));
}

static int download(void *destination, uint64_t source, uint64_t size, void *stream) {
    return cleared(hip.hipMemcpyDtoHAsync(destination, source, size, stream));
}

static int create_event(driver_event_kind kind, void **event) {
    unsigned flags = kind == EVENT_TIMED ? 0 : HIP_EVENT_DISABLE_TIMING;
    if (kind == EVENT_BLOCKS_THREAD) flags |= HIP_EVENT_BLOCKING_SYNC;
    return cleared(hip.hipEventCreateWithFlags(event, flags));
}

static int destroy_event(void *event) { return cleared(hip.hipEventDestroy(event)); }

static int record_event(void *event, void *stream) {
    return cleared(hip.hipEventRecord(event, stream));
}

static int query_event(void *event) { return cleared(hip.hipEventQuery(event)); }

static int wait_for_event(void *event) { return cleared(hip.hipEventSynchronize(event)); }

static int order_after_event(void *stream, void *event) {
    return cleared(hip.hipStreamWaitEvent(stream, event, 0));
}

static int elapsed_ms(float *ms, void *start, void *end) {
    return cleared(hip.hipEventElapsedTime(ms, start, end));
}

const driver_table driver = {
    .open = open_device,
    .locate = locate,
    .describe = describe,
    .install_hooks = hip_install_hooks,
    .shut_down = hip_drain_addresses,
    .enter = enter,
    .leave = leave,
    .free_bytes = free_bytes,
    .synchronize = synchronize,
    .reserve = hip_reserve,
    .unreserve = hip_unreserve,
    .create_page = create_page,
    .release_page = release_page,
    .map_page = map_page,
    .unmap_page = hip_unmap_page,
    .enable_page = hip_enable_page,
    .maps_would_wait = maps_would_wait,
    .allocate = allocate,
    .free = free_allocation,
    .lock_host = hip_lock_host,
    .unlock_host = hip_unlock_host,
    /* Whenever Linux moves a registered page, all of the process's queues stop. */
    .prefers_allocate_locked = true,
    .locate_locked = hip_locate_locked,
    .allocate_locked = hip_allocate_locked,
    .allocate_for_tensors = hip_allocate_for_tensors,
    .free_locked = hip_free_locked,
    .create_stream = create_stream,
    .wait_for_stream = wait_for_stream,
    .is_capturing = is_capturing,
    .upload = upload,
    .unlocked_uploads_block = true,
    .locks_break_captures = true,
    .download = download,
    .create_event = create_event,
    .destroy_event = destroy_event,
    .record_event = record_event,
    .query_event = query_event,
    .wait_for_event = wait_for_event,
    .order_after_event = order_after_event,
    .elapsed_ms = elapsed_ms,
};
