/* A GPU's video memory budget, from DXGI. */
#define COBJMACROS
#include <windows.h>

#include <dxgi1_4.h>
#include <string.h>

#include "base/os.h"

/* Here, so that we link neither dxgi nor dxguid. */
static const IID FACTORY_4 = {
    0x1bc6ea02, 0xef36, 0x464f, {0xbf, 0x0c, 0x21, 0xca, 0x39, 0xe5, 0x16, 0x8a}};
static const IID ADAPTER_3 = {
    0x645967a4, 0x1392, 0x4310, {0xa7, 0x98, 0x80, 0x53, 0xce, 0x3e, 0x93, 0xfd}};

typedef HRESULT(WINAPI *create_factory)(const IID *, void **);

static IDXGIAdapter3 *adapter_with(LUID luid) {
    void *library = os_system_library("dxgi.dll");
    create_factory create = library ? (create_factory)os_symbol(library, "CreateDXGIFactory1") : 0;
    IDXGIFactory4 *factory = NULL;
    if (!create || FAILED(create(&FACTORY_4, (void **)&factory))) return NULL;
    IDXGIAdapter3 *found = NULL;
    HRESULT result = IDXGIFactory4_EnumAdapterByLuid(factory, luid, &ADAPTER_3, (void **)&found);
    IDXGIFactory4_Release(factory);
    return SUCCEEDED(result) ? found : NULL;
}

void os_adapter_find(const os_adapter_id *id, os_adapter *adapter) {
    LUID luid;
    memcpy(&luid, id->luid, sizeof luid);
    IDXGIAdapter3 *found = adapter_with(luid);
    *adapter = (os_adapter){.is_paged = true, .handle = found};
    if (!found) return;

    /* In a set of linked GPUs, the mask's one bit is ours. */
    adapter->node = id->node_mask ? (unsigned)__builtin_ctz(id->node_mask) : 0;
    DXGI_ADAPTER_DESC1 description;
    if (SUCCEEDED(IDXGIAdapter3_GetDesc1(found, &description)))
        adapter->dedicated_bytes = description.DedicatedVideoMemory;
    os_budget reading;
    if (os_adapter_budget(adapter, OS_LOCAL_MEMORY, &reading)) return;
    IDXGIAdapter3_Release(found);
    adapter->handle = NULL;
}

bool os_adapter_budget(const os_adapter *adapter, os_memory_kind kind, os_budget *reading) {
    DXGI_MEMORY_SEGMENT_GROUP group = kind == OS_LOCAL_MEMORY ? DXGI_MEMORY_SEGMENT_GROUP_LOCAL
                                                              : DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL;
    IDXGIAdapter3 *found = adapter->handle;
    DXGI_QUERY_VIDEO_MEMORY_INFO memory;
    if (!found || FAILED(IDXGIAdapter3_QueryVideoMemoryInfo(found, adapter->node, group, &memory)))
        return false;
    *reading = (os_budget){memory.Budget, memory.CurrentUsage};
    return true;
}

bool os_adapter_usage(const os_adapter_id *id, uint64_t *used_bytes) {
    (void)id;
    *used_bytes = 0;
    return false;
}
