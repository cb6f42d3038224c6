/* The part of the CUDA driver API that aimdo uses, declared here so that no SDK is needed. */
#ifndef AIMDO_CUDA_API_H
#define AIMDO_CUDA_API_H

#include <stddef.h>
#include <stdint.h>

#include "base/os.h"

enum {
    CU_ATTRIBUTE_INTEGRATED = 18,
    CU_ATTRIBUTE_TCC_DRIVER = 35,
    CU_ATTRIBUTE_CAPABILITY_MAJOR = 75,
    CU_ATTRIBUTE_CAPABILITY_MINOR = 76,
    CU_ATTRIBUTE_VMM_SUPPORTED = 102,
    CU_ATTRIBUTE_READ_ONLY_LOCKS = 113,
    CU_ALLOCATION_PINNED = 1,
    CU_LOCATION_DEVICE = 1,
    CU_LOCATION_HOST_NODE = 3,
    CU_ACCESS_READ_WRITE = 3,
    CU_GRANULARITY_RECOMMENDED = 1,
    CU_EVENT_BLOCKS = 1,
    CU_EVENT_UNTIMED = 2,
    CU_STREAM_INDEPENDENT = 1,
    CU_CAPTURE_MODE_RELAXED = 2,
    CU_HOST_PORTABLE = 1,
    CU_HOST_MAPPED = 2,
    CU_HOST_READ_ONLY = 8,
    CU_POOL_RESERVED_CURRENT = 5,
    CU_POOL_USED_CURRENT = 7,
    CU_PROC_LEGACY_STREAM = 1,
    CU_PROC_PER_THREAD_STREAM = 2,
    /* As stream handles. 0 means one or the other, by the form of the call. */
    CU_HANDLE_LEGACY = 1,
    CU_HANDLE_PER_THREAD = 2,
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
    X(cuDriverGetVersion, int *)                                                                   \
    X(cuDeviceGetName, char *, int, int)                                                           \
    X(cuDeviceGetPCIBusId, char *, int, int)                                                       \
    X(cuDeviceGet, int *, int)                                                                     \
    X(cuDeviceGetAttribute, int *, int, int)                                                       \
    X(cuDeviceTotalMem_v2, size_t *, int)                                                          \
    X(cuDeviceGetMemPool, void **, int)                                                            \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    X(cuCtxGetCurrent, void **)                                                                    \
    X(cuCtxPushCurrent_v2, void *)                                                                 \
    X(cuCtxPopCurrent_v2, void **)                                                                 \
    X(cuCtxGetDevice, int *)                                                                       \
    X(cuCtxSynchronize, void)                                                                      \
    X(cuThreadExchangeStreamCaptureMode, int *)                                                    \
    X(cuMemGetInfo_v2, size_t *, size_t *)                                                         \
    X(cuMemAlloc_v2, uint64_t *, size_t)                                                           \
    X(cuMemFree_v2, uint64_t)                                                                      \
    X(cuMemGetAllocationGranularity, size_t *, const cu_allocation *, int)                         \
    X(cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t)                         \
    X(cuMemAddressFree, uint64_t, size_t)                                                          \
    X(cuMemCreate, uint64_t *, size_t, const cu_allocation *, uint64_t)                            \
    X(cuMemRelease, uint64_t)                                                                      \
    X(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t)                                      \
    X(cuMemUnmap, uint64_t, size_t)                                                                \
    X(cuMemSetAccess, uint64_t, size_t, const cu_access *, size_t)                                 \
    X(cuMemPoolGetAttribute, void *, int, void *)                                                  \
    X(cuMemPoolTrimTo, void *, size_t)                                                             \
    X(cuMemHostRegister_v2, void *, size_t, unsigned)                                              \
    X(cuMemHostGetDevicePointer_v2, uint64_t *, void *, unsigned)                                  \
    X(cuMemHostUnregister, void *)                                                                 \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                   \
    X(cuMemFreeHost, void *)                                                                       \
    X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *)                                \
    X(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *)                                      \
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

/* Called by address or found only on Windows, so not in the table. */
typedef int (*cu_alloc)(uint64_t *, size_t);
typedef int (*cu_alloc_async)(uint64_t *, size_t, void *);
typedef int (*cu_free)(uint64_t);
typedef int (*cu_free_async)(uint64_t, void *);
typedef int (*cu_create)(uint64_t *, size_t, const cu_allocation *, uint64_t);
typedef int (*cu_set_access)(uint64_t, size_t, const cu_access *, size_t);
typedef int (*cu_begin_capture)(void *, int);
typedef int (*cu_end_capture)(void *, void **);
typedef int (*cu_launch_graph)(void *, void *);
typedef int (*cu_get_luid)(char *, unsigned *, int);

typedef struct nvml_memory {
    uint64_t total, free, used;
} nvml_memory;
typedef int (*nvml_init)(void);
typedef int (*nvml_find_device)(const char *, void **);
typedef int (*nvml_get_memory)(void *, nvml_memory *);

/* NULL if NVML is missing, or cannot report on that GPU. */
void *nvml_open(const char *pci_bus_id);
bool nvml_free_bytes(void *gpu, uint64_t *bytes);

#endif
