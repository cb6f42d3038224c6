/* Stands for DXGI, which under Wine needs a display. */
#define COBJMACROS
#define INITGUID
#include <windows.h>

#include <dxgi1_4.h>
#include <string.h>

#include "../fake_driver.h"

static fake_state *state;
static uint64_t (*budget_bytes)(void);
static os_budget (*shared_budget)(void);

EXPORT void attach(void *library) {
    state = (fake_state *)GetProcAddress(library, "fake_driver");
    budget_bytes = (uint64_t (*)(void))(os_function)GetProcAddress(library, "fake_budget_bytes");
    shared_budget = (os_budget (*)(void))(os_function)GetProcAddress(library, "fake_shared_budget");
}

static HRESULT WINAPI describe(IDXGIAdapter3 *self, DXGI_ADAPTER_DESC1 *description) {
    (void)self;
    *description = (DXGI_ADAPTER_DESC1){.DedicatedVideoMemory = state->dedicated_bytes};
    return S_OK;
}

static HRESULT WINAPI query(IDXGIAdapter3 *self, UINT node, DXGI_MEMORY_SEGMENT_GROUP group,
                            DXGI_QUERY_VIDEO_MEMORY_INFO *memory) {
    (void)self;
    if (node != 0) return E_INVALIDARG;
    if (group == DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL) {
        os_budget shared = shared_budget();
        *memory = (DXGI_QUERY_VIDEO_MEMORY_INFO){.Budget = shared.allowed_bytes,
                                                 .CurrentUsage = shared.used_bytes};
        return S_OK;
    }
    uint64_t own = state->own_bytes;
    uint64_t budget = budget_bytes();
    /* What has spilled is left out. */
    *memory = (DXGI_QUERY_VIDEO_MEMORY_INFO){.Budget = budget,
                                             .CurrentUsage = own < budget ? own : budget};
    return S_OK;
}

static ULONG WINAPI release_adapter(IDXGIAdapter3 *self) {
    (void)self;
    return 0;
}

static HRESULT WINAPI find(IDXGIFactory4 *self, LUID luid, REFIID kind, void **found) {
    static IDXGIAdapter3Vtbl methods = {
        .Release = release_adapter, .GetDesc1 = describe, .QueryVideoMemoryInfo = query};
    static IDXGIAdapter3 adapter = {&methods};
    (void)self;
    if (!IsEqualIID(kind, &IID_IDXGIAdapter3)) return E_NOINTERFACE;
    if (memcmp(&luid, SIM_LUID, sizeof luid) != 0) return DXGI_ERROR_NOT_FOUND;
    *found = &adapter;
    return S_OK;
}

static ULONG WINAPI release(IDXGIFactory4 *self) {
    (void)self;
    return 0;
}

EXPORT HRESULT WINAPI CreateDXGIFactory1(REFIID kind, void **created) {
    static IDXGIFactory4Vtbl methods = {.Release = release, .EnumAdapterByLuid = find};
    static IDXGIFactory4 factory = {&methods};
    *created = &factory;
    return IsEqualIID(kind, &IID_IDXGIFactory4) ? S_OK : E_NOINTERFACE;
}
