/* Sees torch's allocations before the driver does.
 *
 * The CUDA runtime and torch keep the driver's entry points in their own writable data. We find
 * those pointers by value and swap them; no code is rewritten. Each of torch's allocator modes has
 * its own route: cuMemAlloc, cuMemAllocAsync, and cuMemCreate for expandable segments. */
#include "aimdo.h"
#include "allocator/pressure.h"
#include "base/driver.h"
#include "base/os.h"
#include "base/spans.h"
#include "cuda_api.h"
#include "device/captures.h"

enum {
    ALLOC,
    ALLOC_ASYNC,
    ALLOC_PER_THREAD,
    FREE,
    FREE_ASYNC,
    FREE_PER_THREAD,
    CREATE,
    SET_ACCESS,
    BEGIN_CAPTURE,
    END_CAPTURE,
    LAUNCH_GRAPH,
    HOOK_COUNT
};
static os_function originals[HOOK_COUNT];

/* What a graph allocates has no memory until its first launch, and the driver refuses to free it
 * before then, at which torch ends the process. So would any error of ours that stops a capture. */
static os_mutex graphs_lock;
static spans graphs_allocations;
#define INVALID_VALUE 1

typedef struct arguments {
    uint64_t *result;
    size_t size;
    void *stream;
    const cu_allocation *properties;
    uint64_t flags;
    void *graph;
} arguments;

static int current_ordinal(void) {
    int ordinal = 0;
    return cuda.cuCtxGetDevice(&ordinal) == DRIVER_OK ? ordinal : -1;
}

static int attempt_alloc(void *opaque) {
    const arguments *call = opaque;
    return ((cu_alloc)originals[ALLOC])(call->result, call->size);
}

/* A pool that refuses keeps all that was free, and then needs more than the request's size. A
 * capture does not allow a trim. */
static void trim_pool(void) {
    void *pool = NULL;
    if (!aimdo_capture_active() && !cuda.cuDeviceGetMemPool(&pool, current_ordinal()))
        cuda.cuMemPoolTrimTo(pool, 0);
}

static int attempt_alloc_async(void *opaque) {
    const arguments *call = opaque;
    int code = ((cu_alloc_async)originals[ALLOC_ASYNC])(call->result, call->size, call->stream);
    if (code == DRIVER_OUT_OF_MEMORY) trim_pool();
    if (code == DRIVER_OK && aimdo_capture_active()) {
        os_lock(&graphs_lock);
        if (!spans_find(&graphs_allocations, *call->result, 1))
            spans_add(&graphs_allocations, *call->result, 1);
        os_unlock(&graphs_lock);
    }
    return code;
}

static int attempt_create(void *opaque) {
    const arguments *call = opaque;
    return ((cu_create)originals[CREATE])(call->result, call->size, call->properties, call->flags);
}

/* Under Linux alone, and from CUDA 12.2. */
static int attempt_create_in_ram(void *opaque) {
    const arguments *call = opaque;
    cu_allocation in_ram = {.type = CU_ALLOCATION_PINNED, .location_type = CU_LOCATION_HOST_NODE};
    return ((cu_create)originals[CREATE])(call->result, call->size, &in_ram, call->flags);
}

static int hook_alloc(uint64_t *address, size_t size) {
    arguments call = {.result = address, .size = size};
    return pressure_allocate(&(allocation){current_ordinal(), size, size, true, attempt_alloc,
                                           &call, address, .is_cached = true});
}

static int hook_create(uint64_t *handle, size_t size, const cu_allocation *properties,
                       uint64_t flags) {
    arguments call = {.result = handle, .size = size, .properties = properties, .flags = flags};
    bool on_device = properties && properties->location_type == CU_LOCATION_DEVICE;
    int ordinal = on_device ? properties->location_id : -1;
    return pressure_allocate(&(allocation){ordinal, size, size, true, attempt_create, &call,
                                           .is_cached = true, .is_piece = true,
                                           .attempt_in_ram = attempt_create_in_ram});
}

static int hook_set_access(uint64_t address, size_t size, const cu_access *access, size_t count) {
    int code = ((cu_set_access)originals[SET_ACCESS])(address, size, access, count);
    pressure_settle(current_ordinal());
    return code;
}

static bool read_pool(int ordinal, uint64_t *reserved_bytes, uint64_t *used_bytes) {
    void *pool = NULL;
    return !cuda.cuDeviceGetMemPool(&pool, ordinal) &&
           !cuda.cuMemPoolGetAttribute(pool, CU_POOL_RESERVED_CURRENT, reserved_bytes) &&
           !cuda.cuMemPoolGetAttribute(pool, CU_POOL_USED_CURRENT, used_bytes);
}

static void *legacy_as_null(void *stream) {
    return (uintptr_t)stream == CU_HANDLE_LEGACY ? NULL : stream;
}

static void *null_as_per_thread(void *stream) {
    return stream ? stream : (void *)CU_HANDLE_PER_THREAD;
}

static int hook_alloc_async(uint64_t *address, size_t size, void *stream) {
    arguments call = {.result = address, .size = size, .stream = stream};
    return pressure_allocate_pooled((allocation){current_ordinal(), size, size, true,
                                                 attempt_alloc_async, &call, .address = address},
                                    legacy_as_null(stream), read_pool);
}

static int hook_alloc_per_thread(uint64_t *address, size_t size, void *stream) {
    return hook_alloc_async(address, size, null_as_per_thread(stream));
}

static int hook_free(uint64_t address) {
    return pressure_takes_free(address, NULL) ? DRIVER_OK : ((cu_free)originals[FREE])(address);
}

static int hook_free_async(uint64_t address, void *stream) {
    if (pressure_takes_free(address, legacy_as_null(stream))) return DRIVER_OK;
    os_lock(&graphs_lock);
    bool is_a_graphs = spans_remove(&graphs_allocations, address) != 0;
    os_unlock(&graphs_lock);
    int code = ((cu_free_async)originals[FREE_ASYNC])(address, stream);
    return is_a_graphs && code == INVALID_VALUE ? DRIVER_OK : code;
}

static int hook_free_per_thread(uint64_t address, void *stream) {
    return hook_free_async(address, null_as_per_thread(stream));
}

static int hook_begin_capture(void *stream, int mode) {
    return captures_begin((cu_begin_capture)originals[BEGIN_CAPTURE], stream, mode);
}

static int hook_end_capture(void *stream, void **graph) {
    int code = ((cu_end_capture)originals[END_CAPTURE])(stream, graph);
    /* The result does not tell: a capture that went wrong ends with an error. */
    if (!driver.is_capturing(stream)) captures_end(stream);
    return code;
}

static int attempt_launch_graph(void *opaque) {
    const arguments *call = opaque;
    return ((cu_launch_graph)originals[LAUNCH_GRAPH])(call->graph, call->stream);
}

static int hook_launch_graph(void *graph, void *stream) {
    arguments call = {.graph = graph, .stream = stream};
    int code = attempt_launch_graph(&call);
    if (code != DRIVER_OUT_OF_MEMORY) return code;
    return pressure_launch_again(current_ordinal(), attempt_launch_graph, &call);
}

int cuda_install_hooks(void) {
    /* From CUDA 13, torch on Windows links a stub that loads the runtime as "nvcudart". */
    static const char *const MODULES[] = {"libcudart", "libc10_cuda", "cudart64",
                                          "nvcudart",  "c10_cuda",    NULL};
    static const struct {
        const char *name;
        os_function hook;
        bool per_thread;
    } HOOKS[HOOK_COUNT] = {
        [ALLOC] = {"cuMemAlloc", (os_function)hook_alloc, false},
        [ALLOC_ASYNC] = {"cuMemAllocAsync", (os_function)hook_alloc_async, false},
        [ALLOC_PER_THREAD] = {"cuMemAllocAsync", (os_function)hook_alloc_per_thread, true},
        [FREE] = {"cuMemFree", (os_function)hook_free, false},
        [FREE_ASYNC] = {"cuMemFreeAsync", (os_function)hook_free_async, false},
        [FREE_PER_THREAD] = {"cuMemFreeAsync", (os_function)hook_free_per_thread, true},
        [CREATE] = {"cuMemCreate", (os_function)hook_create, false},
        [SET_ACCESS] = {"cuMemSetAccess", (os_function)hook_set_access, false},
        [BEGIN_CAPTURE] = {"cuStreamBeginCapture", (os_function)hook_begin_capture, false},
        [END_CAPTURE] = {"cuStreamEndCapture", (os_function)hook_end_capture, false},
        [LAUNCH_GRAPH] = {"cuGraphLaunch", (os_function)hook_launch_graph, false},
    };
    if (!cuda.cuGetProcAddress_v2) return 0;
    /* All or none. */
    for (int i = 0; i < HOOK_COUNT; i++) {
        if (!originals[i])
            cuda.cuGetProcAddress_v2(
                HOOKS[i].name, &originals[i], CU_API_VERSION,
                HOOKS[i].per_thread ? CU_PROC_PER_THREAD_STREAM : CU_PROC_LEGACY_STREAM, NULL);
        if (!originals[i]) return 0;
    }
    int count = 0;
    for (int i = 0; i < HOOK_COUNT; i++)
        count += os_rebind_data(MODULES, originals[i], HOOKS[i].hook);
    return count;
}
