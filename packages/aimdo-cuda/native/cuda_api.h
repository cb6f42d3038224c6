/* The part of the CUDA driver API that aimdo uses, declared here so that no SDK is needed. */
#ifndef AIMDO_CUDA_API_H
#define AIMDO_CUDA_API_H

#include <stddef.h>
#include <stdint.h>

#include "os.h"

enum {
    CU_ATTRIBUTE_INTEGRATED = 18,
    CU_ATTRIBUTE_VMM_SUPPORTED = 102,
    CU_ALLOCATION_PINNED = 1,
    CU_LOCATION_DEVICE = 1,
    CU_ACCESS_READ_WRITE = 3,
    CU_GRANULARITY_RECOMMENDED = 1,
    CU_EVENT_BLOCKING_SYNC = 1,
    CU_EVENT_DISABLE_TIMING = 2,
    CU_STREAM_NON_BLOCKING = 1,
    CU_CAPTURE_MODE_RELAXED = 2,
    CU_HOST_PORTABLE = 1,
    CU_POOL_RESERVED_CURRENT = 5,
    CU_POOL_USED_CURRENT = 7,
    CU_PROC_LEGACY_STREAM = 1,
    /* Later versions give some names other signatures. */
    CU_API_VERSION = 12000,
};

typedef struct cu_allocation {
    int type, handle_types, location_type, location_id;
    void *win32_metadata;
    uint8_t flags[8];
} cu_allocation;

typedef struct cu_access {
    int location_type, location_id, flags;
} cu_access;

#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit, unsigned)                                                                            \
    X(cuGetErrorString, int, const char **)                                                        \
    X(cuGetProcAddress_v2, const char *, os_function *, int, uint64_t, int *)                      \
    X(cuDeviceGet, int *, int)                                                                     \
    X(cuDeviceGetAttribute, int *, int, int)                                                       \
    X(cuDeviceTotalMem_v2, size_t *, int)                                                          \
    X(cuDeviceGetMemPool, void **, int)                                                            \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    X(cuCtxPushCurrent_v2, void *)                                                                 \
    X(cuCtxPopCurrent_v2, void **)                                                                 \
    X(cuCtxGetDevice, int *)                                                                       \
    X(cuCtxSynchronize, void)                                                                      \
    X(cuThreadExchangeStreamCaptureMode, int *)                                                    \
    X(cuMemGetInfo_v2, size_t *, size_t *)                                                         \
    X(cuMemGetAllocationGranularity, size_t *, const cu_allocation *, int)                         \
    X(cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t)                         \
    X(cuMemAddressFree, uint64_t, size_t)                                                          \
    X(cuMemCreate, uint64_t *, size_t, const cu_allocation *, uint64_t)                            \
    X(cuMemRelease, uint64_t)                                                                      \
    X(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t)                                      \
    X(cuMemUnmap, uint64_t, size_t)                                                                \
    X(cuMemSetAccess, uint64_t, size_t, const cu_access *, size_t)                                 \
    X(cuMemPoolGetAttribute, void *, int, void *)                                                  \
    X(cuMemHostRegister_v2, void *, size_t, unsigned)                                              \
    X(cuMemHostUnregister, void *)                                                                 \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                   \
    X(cuMemFreeHost, void *)                                                                       \
    X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *)                                \
    X(cuStreamCreate, void **, unsigned)                                                           \
    X(cuStreamSynchronize, void *)                                                                 \
    X(cuStreamIsCapturing, void *, int *)                                                          \
    X(cuStreamWaitEvent, void *, void *, unsigned)                                                 \
    X(cuEventCreate, void **, unsigned)                                                            \
    X(cuEventDestroy_v2, void *)                                                                   \
    X(cuEventRecord, void *, void *)                                                               \
    X(cuEventQuery, void *)                                                                        \
    X(cuEventSynchronize, void *)                                                                  \
    X(cuEventElapsedTime, float *, void *, void *)

#define DECLARE_FUNCTION(name, ...) int (*name)(__VA_ARGS__);
typedef struct cuda_api {
    CUDA_FUNCTIONS(DECLARE_FUNCTION)
} cuda_api;

/* Filled in when the first device is opened. */
extern cuda_api cuda;

int cuda_install_hooks(void);

#endif
