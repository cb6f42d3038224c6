/* The part of HIP that aimdo uses, declared here so that no SDK is needed. */
#ifndef AIMDO_HIP_API_H
#define AIMDO_HIP_API_H

#include <stddef.h>
#include <stdint.h>

#include "base/driver.h"

enum {
    HIP_INVALID_VALUE = 1,
    HIP_CAPTURE_INVALIDATED = 901,
    HIP_CAPTURE_UNJOINED = 904,
    HIP_IMPLICIT_CAPTURE = 906,
    /* These two are not CUDA's numbers. */
    HIP_ATTRIBUTE_INTEGRATED = 16,
    HIP_ATTRIBUTE_VMM_SUPPORTED = 89,
    HIP_ALLOCATION_PINNED = 1,
    HIP_LOCATION_DEVICE = 1,
    HIP_ACCESS_READ_WRITE = 3,
    HIP_GRANULARITY_RECOMMENDED = 1,
    HIP_EVENT_BLOCKING_SYNC = 1,
    HIP_EVENT_DISABLE_TIMING = 2,
    HIP_STREAM_NON_BLOCKING = 1,
    HIP_CAPTURE_MODE_RELAXED = 2,
    HIP_HOST_PORTABLE = 1,
    HIP_POOL_RESERVED_CURRENT = 5,
    HIP_POOL_USED_CURRENT = 7,
};
#define HIP_HOST_NON_COHERENT 0x80000000U

/* HIP's own, which is not ROCm's: ROCm 10.2 carries HIP 7.17. */
#define HIP_RELEASE(major, minor) (((major) * 10000000) + ((minor) * 100000))

typedef struct hip_allocation {
    int type, handle_types, location_type, location_id;
    void *win32_metadata;
    uint8_t flags[8];
} hip_allocation;

typedef struct hip_access {
    int location_type, location_id, flags;
} hip_access;

/* The R0600 layout. The export with no suffix fills in an older one, so it is no fallback. */
typedef struct hip_properties {
    char name[256];
    char uuid[16];
    char luid[8];
    unsigned node_mask;
    uint64_t total_bytes;
    char unused[864];
    char architecture[256];
    char unused_tail[56];
} hip_properties;

#define HIP_FUNCTIONS(X)                                                                           \
    X(hipInit, unsigned)                                                                           \
    X(hipGetLastError, void)                                                                       \
    X(hipDrvGetErrorString, int, const char **)                                                    \
    X(hipRuntimeGetVersion, int *)                                                                 \
    X(hipGetDeviceCount, int *)                                                                    \
    X(hipGetDevice, int *)                                                                         \
    X(hipSetDevice, int)                                                                           \
    X(hipGetDevicePropertiesR0600, hip_properties *, int)                                          \
    X(hipDeviceGetAttribute, int *, int, int)                                                      \
    X(hipDeviceGetPCIBusId, char *, int, int)                                                      \
    X(hipDeviceGetMemPool, void **, int)                                                           \
    X(hipDeviceSynchronize, void)                                                                  \
    X(hipThreadExchangeStreamCaptureMode, int *)                                                   \
    X(hipMalloc, void **, size_t)                                                                  \
    X(hipMallocAsync, void **, size_t, void *)                                                     \
    X(hipFree, void *)                                                                             \
    X(hipFreeAsync, void *, void *)                                                                \
    X(hipMemGetInfo, size_t *, size_t *)                                                           \
    X(hipMemGetAllocationGranularity, size_t *, const hip_allocation *, int)                       \
    X(hipMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t)                        \
    X(hipMemAddressFree, uint64_t, size_t)                                                         \
    X(hipMemCreate, uint64_t *, size_t, const hip_allocation *, uint64_t)                          \
    X(hipMemRelease, uint64_t)                                                                     \
    X(hipMemRetainAllocationHandle, uint64_t *, uint64_t)                                          \
    X(hipMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t)                                     \
    X(hipMemUnmap, uint64_t, size_t)                                                               \
    X(hipMemSetAccess, uint64_t, size_t, const hip_access *, size_t)                               \
    X(hipMemPoolGetAttribute, void *, int, void *)                                                 \
    X(hipHostRegister, void *, size_t, unsigned)                                                   \
    X(hipHostUnregister, void *)                                                                   \
    X(hipHostGetDevicePointer, void **, void *, unsigned)                                          \
    X(hipHostMalloc, void **, size_t, unsigned)                                                    \
    X(hipHostFree, void *)                                                                         \
    X(hipMemcpyHtoDAsync, uint64_t, const void *, size_t, void *)                                  \
    X(hipMemcpyDtoHAsync, void *, uint64_t, size_t, void *)                                        \
    X(hipStreamCreateWithFlags, void **, unsigned)                                                 \
    X(hipStreamQuery, void *)                                                                      \
    X(hipStreamSynchronize, void *)                                                                \
    X(hipStreamBeginCapture, void *, int)                                                          \
    X(hipStreamEndCapture, void *, void **)                                                        \
    X(hipStreamIsCapturing, void *, int *)                                                         \
    X(hipStreamWaitEvent, void *, void *, unsigned)                                                \
    X(hipEventCreateWithFlags, void **, unsigned)                                                  \
    X(hipEventDestroy, void *)                                                                     \
    X(hipEventRecord, void *, void *)                                                              \
    X(hipEventQuery, void *)                                                                       \
    X(hipEventSynchronize, void *)                                                                 \
    X(hipEventElapsedTime, float *, void *, void *)

#define DECLARE_FUNCTION(name, ...) int (*name)(__VA_ARGS__);
typedef struct hip_api {
    HIP_FUNCTIONS(DECLARE_FUNCTION)
    void *library; /* set once all the rest is */
    int version;
} hip_api;

/* Filled in when the first device is opened. */
extern hip_api hip;

/* HIP keeps a thread's last error until it is read, and torch would raise ours after its next
 * kernel. So every result passes through this. Once only: with no device, the read fails too. */
static inline int cleared(int code) {
    if (code != DRIVER_OK) hip.hipGetLastError();
    return code;
}

/* hip_hooks.c */
int hip_install_hooks(void);

/* hip_host.c */
int hip_lock_host(void *address, uint64_t size);
int hip_unlock_host(void *address);
int hip_locate_locked(void *address, uint64_t *on_device);
int hip_allocate_locked(uint64_t size, void **address);
int hip_allocate_for_tensors(uint64_t size, void **address);
int hip_free_locked(void *address);

/* hip_pages.c */
int hip_enable_page(const driver_device *device, uint64_t address, uint64_t size);
int hip_unmap_page(uint64_t address, uint64_t size);

/* machine.c, in each system's folder. */
/* Notes how this version of HIP treats the device on this system. Comes last in opening it. */
void hip_survey_machine(driver_device *device);
/* Takes from HIP's figure what it overlooks. Calls for one device come one at a time. */
uint64_t hip_truly_free_bytes(const driver_device *device, uint64_t reported_bytes);

/* addresses.c, in each system's folder. */
int hip_reserve(uint64_t size, uint64_t *address);
int hip_unreserve(uint64_t address, uint64_t size);
void hip_after_unmap(uint64_t address, uint64_t size);
/* Has that follow everybody's unmaps. Returns the pointers rebound. */
int hip_hook_unmaps(void);
/* Somebody else has used up this much address space, or may. */
void hip_count_addresses(uint64_t size);
void hip_drain_addresses(void);

#endif
