/* Stands for torch's expandable segments on CUDA, whose table is filled only at first use. */
#include "cuda_client.h"

static __typeof__(cuMemCreate) *volatile create;
static __typeof__(cuMemSetAccess) *volatile set_access;

EXPORT int torch_create(uint64_t size, CUmemGenericAllocationHandle *handle) {
    LOOK_UP(create, "cuMemCreate");
    LOOK_UP(set_access, "cuMemSetAccess");
    CUmemAllocationProp page = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .location = {CU_MEM_LOCATION_TYPE_DEVICE, SIM_ORDINAL}};
    IN_CONTEXT(create(handle, size, &page, 0));
}

EXPORT int torch_release(CUmemGenericAllocationHandle handle) { IN_CONTEXT(cuMemRelease(handle)); }

EXPORT int torch_reserve(uint64_t size, CUdeviceptr *address) {
    IN_CONTEXT(cuMemAddressReserve(address, size, 0, 0, 0));
}

EXPORT int torch_map(CUdeviceptr address, uint64_t size, CUmemGenericAllocationHandle handle) {
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, SIM_ORDINAL},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    IN_CONTEXT(cuMemMap(address, size, 0, handle, 0) || set_access(address, size, &access, 1));
}
