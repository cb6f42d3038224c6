/* Stands for torch's expandable segments on CUDA, whose table is filled only at first use. */
#include "cuda_client.h"

static __typeof__(cuMemCreate) *volatile create;

EXPORT int torch_create(uint64_t size, CUmemGenericAllocationHandle *handle) {
    LOOK_UP(create, "cuMemCreate");
    CUmemAllocationProp page = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .location = {CU_MEM_LOCATION_TYPE_DEVICE, SIM_ORDINAL}};
    IN_CONTEXT(create(handle, size, &page, 0));
}

EXPORT int torch_release(CUmemGenericAllocationHandle handle) { IN_CONTEXT(cuMemRelease(handle)); }
