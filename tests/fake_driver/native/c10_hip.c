/* Stands for torch's allocators on ROCm, which call HIP through import entries. */
#include "fake_hip.h"

/* tests/real_hip builds this too, for its one GPU. */
#ifndef ORDINAL
#define ORDINAL SIM_ORDINAL
#endif

/* As torch does: on the right device, and clearing the failure that it has seen. Any other error
 * would be raised by its next kernel. */
#define AS_TORCH(call)                                                                             \
    int previous = 0;                                                                              \
    (void)hipGetDevice(&previous);                                                                 \
    (void)hipSetDevice(ORDINAL);                                                                   \
    int code = (int)(call);                                                                        \
    if (code) (void)hipGetLastError();                                                             \
    (void)hipSetDevice(previous);                                                                  \
    return code

EXPORT int torch_malloc(uint64_t size) {
    void *address = NULL;
    AS_TORCH(hipMalloc(&address, size));
}

EXPORT int torch_malloc_async(uint64_t size) {
    void *address = NULL;
    AS_TORCH(hipMallocAsync(&address, size, NULL));
}

EXPORT int torch_allocate(void **address, uint64_t size, int ordered, hipStream_t stream) {
    AS_TORCH(ordered ? hipMallocAsync(address, size, stream) : hipMalloc(address, size));
}

EXPORT int torch_free(void *address, int ordered, hipStream_t stream) {
    AS_TORCH(ordered ? hipFreeAsync(address, stream) : hipFree(address));
}

static hipError_t trim_pool(void) {
    hipMemPool_t pool = NULL;
    hipError_t code = hipDeviceGetMemPool(&pool, ORDINAL);
    if (!code) code = hipDeviceSynchronize();
    return code ? code : hipMemPoolTrimTo(pool, 0);
}

EXPORT int torch_trim(void) { AS_TORCH(trim_pool()); }

EXPORT int torch_create(uint64_t size, hipMemGenericAllocationHandle_t *handle) {
    hipMemAllocationProp page = {.type = hipMemAllocationTypePinned,
                                 .location = {hipMemLocationTypeDevice, ORDINAL}};
    AS_TORCH(hipMemCreate(handle, size, &page, 0));
}

EXPORT int torch_release(hipMemGenericAllocationHandle_t handle) {
    AS_TORCH(hipMemRelease(handle));
}

EXPORT int torch_reserve(uint64_t size, void **address) {
    AS_TORCH(hipMemAddressReserve(address, size, 0, NULL, 0));
}

EXPORT int torch_map(void *address, uint64_t size, hipMemGenericAllocationHandle_t handle) {
    hipMemAccessDesc access = {{hipMemLocationTypeDevice, ORDINAL}, hipMemAccessFlagsProtReadWrite};
    AS_TORCH(hipMemMap(address, size, 0, handle, 0) || hipMemSetAccess(address, size, &access, 1));
}

EXPORT int torch_unmap(void *address, uint64_t size) { AS_TORCH(hipMemUnmap(address, size)); }

EXPORT int torch_pin(void *address, uint64_t size) {
    AS_TORCH(hipHostRegister(address, size, hipHostRegisterPortable));
}
