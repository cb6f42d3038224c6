// Compiles only if hip_api.h agrees with AMD's header.
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include "abi.h"
#include "hip_api.h"

// Picks the C function from among its C++ overloads.
#define hipMallocAsync static_cast<hipError_t (&)(void **, size_t, hipStream_t)>(hipMallocAsync)

HIP_FUNCTIONS(SAME_DECLARATION)

SAME_VALUE(DRIVER_OUT_OF_MEMORY, hipErrorOutOfMemory)
SAME_VALUE(DRIVER_NOT_READY, hipErrorNotReady)
SAME_VALUE(DRIVER_CAPTURING, hipErrorStreamCaptureUnsupported)
SAME_VALUE(DRIVER_UNKNOWN_ERROR, hipErrorUnknown)
SAME_VALUE(HIP_INVALID_VALUE, hipErrorInvalidValue)
SAME_VALUE(DRIVER_ALREADY_LOCKED, hipErrorHostMemoryAlreadyRegistered)
SAME_VALUE(DRIVER_NOT_SUPPORTED, hipErrorNotSupported)
SAME_VALUE(HIP_CAPTURE_INVALIDATED, hipErrorStreamCaptureInvalidated)
SAME_VALUE(HIP_CAPTURE_UNJOINED, hipErrorStreamCaptureUnjoined)
SAME_VALUE(HIP_IMPLICIT_CAPTURE, hipErrorStreamCaptureImplicit)
SAME_VALUE(HIP_ATTRIBUTE_INTEGRATED, hipDeviceAttributeIntegrated)
SAME_VALUE(HIP_ATTRIBUTE_VMM_SUPPORTED, hipDeviceAttributeVirtualMemoryManagementSupported)
SAME_VALUE(HIP_ALLOCATION_PINNED, hipMemAllocationTypePinned)
SAME_VALUE(HIP_LOCATION_DEVICE, hipMemLocationTypeDevice)
SAME_VALUE(HIP_ACCESS_READ_WRITE, hipMemAccessFlagsProtReadWrite)
SAME_VALUE(HIP_GRANULARITY_RECOMMENDED, hipMemAllocationGranularityRecommended)
SAME_VALUE(HIP_EVENT_BLOCKING_SYNC, hipEventBlockingSync)
SAME_VALUE(HIP_EVENT_DISABLE_TIMING, hipEventDisableTiming)
SAME_VALUE(HIP_STREAM_NON_BLOCKING, hipStreamNonBlocking)
SAME_VALUE(HIP_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed)
SAME_VALUE(HIP_HOST_PORTABLE, hipHostRegisterPortable)
SAME_VALUE(HIP_HOST_NON_COHERENT, hipHostMallocNonCoherent)
SAME_VALUE(HIP_POOL_RESERVED_CURRENT, hipMemPoolAttrReservedMemCurrent)
SAME_VALUE(HIP_POOL_USED_CURRENT, hipMemPoolAttrUsedMemCurrent)
SAME_VALUE(HIP_RELEASE(HIP_VERSION_MAJOR, HIP_VERSION_MINOR) + HIP_VERSION_PATCH, HIP_VERSION)

SAME_SIZE(hip_allocation, hipMemAllocationProp)
SAME_FIELD(hip_allocation, type, hipMemAllocationProp, type)
SAME_FIELD(hip_allocation, handle_types, hipMemAllocationProp, requestedHandleType)
SAME_FIELD(hip_allocation, location_type, hipMemAllocationProp, location.type)
SAME_FIELD(hip_allocation, location_id, hipMemAllocationProp, location.id)
SAME_SIZE(hip_access, hipMemAccessDesc)
SAME_FIELD(hip_access, location_type, hipMemAccessDesc, location.type)
SAME_FIELD(hip_access, location_id, hipMemAccessDesc, location.id)
SAME_FIELD(hip_access, flags, hipMemAccessDesc, flags)
SAME_SIZE(hip_properties, hipDeviceProp_tR0600)
SAME_FIELD(hip_properties, name, hipDeviceProp_tR0600, name)
SAME_FIELD(hip_properties, luid, hipDeviceProp_tR0600, luid)
SAME_FIELD(hip_properties, node_mask, hipDeviceProp_tR0600, luidDeviceNodeMask)
SAME_FIELD(hip_properties, total_bytes, hipDeviceProp_tR0600, totalGlobalMem)
SAME_FIELD(hip_properties, architecture, hipDeviceProp_tR0600, gcnArchName)
