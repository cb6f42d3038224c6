/* Sees torch's allocations before HIP does, by swapping the import entries of torch's libraries.
 *
 * Each of torch's allocator modes has its own route: hipMalloc, hipMallocAsync, and hipMemCreate
 * for expandable segments. */
#include "allocator/pressure.h"
#include "device/captures.h"
#include "hip_api.h"

typedef struct request {
    int (*call)(const struct request *);
    void *result;
    size_t size;
    void *stream;
    const hip_allocation *properties;
    uint64_t flags;
} request;

static int current_ordinal(void) {
    int ordinal = 0;
    return cleared(hip.hipGetDevice(&ordinal)) == DRIVER_OK ? ordinal : -1;
}

/* Leaves no error behind, since a later attempt may succeed. torch goes by the result. */
static int attempt(void *opaque) {
    const request *pending = opaque;
    return cleared(pending->call(pending));
}

static allocation allocation_for(request *pending) {
    return (allocation){
        current_ordinal(),         pending->size, pending->size, true, attempt, pending,
        .address = pending->result};
}

static int call_malloc(const request *pending) {
    return hip.hipMalloc((void **)pending->result, pending->size);
}

static int call_malloc_async(const request *pending) {
    return hip.hipMallocAsync((void **)pending->result, pending->size, pending->stream);
}

static int call_create(const request *pending) {
    return hip.hipMemCreate(pending->result, pending->size, pending->properties, pending->flags);
}

static int hook_malloc(void **address, size_t size) {
    request pending = {call_malloc, (void *)address, .size = size};
    allocation wanted = allocation_for(&pending);
    wanted.is_cached = true;
    return pressure_allocate(&wanted);
}

static bool read_pool(int ordinal, uint64_t *reserved_bytes, uint64_t *used_bytes) {
    void *pool = NULL;
    int code = hip.hipDeviceGetMemPool(&pool, ordinal);
    if (!code) code = hip.hipMemPoolGetAttribute(pool, HIP_POOL_RESERVED_CURRENT, reserved_bytes);
    if (!code) code = hip.hipMemPoolGetAttribute(pool, HIP_POOL_USED_CURRENT, used_bytes);
    return cleared(code) == DRIVER_OK;
}

static int hook_malloc_async(void **address, size_t size, void *stream) {
    request pending = {call_malloc_async, (void *)address, size, .stream = stream};
    return pressure_allocate_pooled(allocation_for(&pending), stream, read_pool);
}

static int hook_free(void *address) {
    return pressure_takes_free((uintptr_t)address, NULL) ? DRIVER_OK : hip.hipFree(address);
}

static int hook_free_async(void *address, void *stream) {
    return pressure_takes_free((uintptr_t)address, stream) ? DRIVER_OK
                                                           : hip.hipFreeAsync(address, stream);
}

static int hook_create(uint64_t *handle, size_t size, const hip_allocation *properties,
                       uint64_t flags) {
    request pending = {call_create, handle, size, .properties = properties, .flags = flags};
    allocation wanted = allocation_for(&pending);
    wanted.address = NULL;
    wanted.is_cached = wanted.is_piece = true;
    if (!properties || properties->location_type != HIP_LOCATION_DEVICE) wanted.ordinal = -1;
    return pressure_allocate(&wanted);
}

/* Trimming torch's cache makes it map memory again, so we answer for those mappings too. */
static int hook_set_access(uint64_t address, size_t size, const hip_access *access, size_t count) {
    int code = hip.hipMemSetAccess(address, size, access, count);
    if (code == DRIVER_OK) pressure_settle(current_ordinal());
    return code;
}

static int hook_reserve(uint64_t *address, size_t size, size_t alignment, uint64_t hint,
                        uint64_t flags) {
    int code = hip.hipMemAddressReserve(address, size, alignment, hint, flags);
    if (code == DRIVER_OK) hip_count_addresses(size);
    return code;
}

static int hook_begin_capture(void *stream, int mode) {
    return captures_begin(hip.hipStreamBeginCapture, stream, mode);
}

static int hook_end_capture(void *stream, void **graph) {
    int code = cleared(hip.hipStreamEndCapture(stream, graph));
    /* After these two the capture is over, but the stream may claim for ever that it is not. */
    bool failed = code == HIP_CAPTURE_INVALIDATED || code == HIP_CAPTURE_UNJOINED;
    if (failed || !driver.is_capturing(stream)) captures_end(stream);
    return code;
}

int hip_install_hooks(void) {
    static const char *const MODULES[] = {"libc10_hip", "libtorch_hip", "c10_hip", "torch_hip",
                                          NULL};
    if (!hip.library) return 0;
    return hip_hook_unmaps() +
           os_rebind_import(MODULES, "hipStreamEndCapture", (os_function)hook_end_capture) +
           os_rebind_import(MODULES, "hipStreamBeginCapture", (os_function)hook_begin_capture) +
           os_rebind_import(MODULES, "hipFree", (os_function)hook_free) +
           os_rebind_import(MODULES, "hipFreeAsync", (os_function)hook_free_async) +
           os_rebind_import(MODULES, "hipMalloc", (os_function)hook_malloc) +
           os_rebind_import(MODULES, "hipMallocAsync", (os_function)hook_malloc_async) +
           os_rebind_import(MODULES, "hipMemCreate", (os_function)hook_create) +
           os_rebind_import(MODULES, "hipMemSetAccess", (os_function)hook_set_access) +
           os_rebind_import(MODULES, "hipMemAddressReserve", (os_function)hook_reserve);
}
