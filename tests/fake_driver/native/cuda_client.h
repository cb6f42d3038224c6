/* For the stand-ins that keep the driver's entry points in their own data. */
#ifndef AIMDO_CUDA_CLIENT_H
#define AIMDO_CUDA_CLIENT_H

#include <cuda.h>

#include "fake_driver.h"

#define LOOK_UP_PER_THREAD(slot, name)                                                             \
    if (!(slot))                                                                                   \
    cuGetProcAddress(name, (void **)&(slot), CUDA_VERSION,                                         \
                     CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, NULL)

#define LOOK_UP(slot, name)                                                                        \
    if (!(slot))                                                                                   \
    cuGetProcAddress(name, (void **)&(slot), CUDA_VERSION, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL)

#define IN_CONTEXT(call)                                                                           \
    CUcontext context = NULL;                                                                      \
    cuDevicePrimaryCtxRetain(&context, SIM_ORDINAL);                                               \
    cuCtxPushCurrent(context);                                                                     \
    int code = (int)(call);                                                                        \
    cuCtxPopCurrent(&context);                                                                     \
    return code

#endif
