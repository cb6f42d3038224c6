/* Free memory from NVML, for Windows, where cuMemGetInfo drifts away from the truth. */
#include "cuda_api.h"

/* Set while devices are opened, which happens one at a time. */
static nvml_find_device find_device;
static nvml_get_memory get_memory;

static bool bind_library(void) {
    if (find_device) return true;
    void *library = os_system_library("nvml.dll");
    if (!library)
        library = os_system_library("%ProgramW6432%\\NVIDIA Corporation\\NVSMI\\nvml.dll");
    if (!library) return false;
    nvml_init init = (nvml_init)os_symbol(library, "nvmlInit_v2");
    get_memory = (nvml_get_memory)os_symbol(library, "nvmlDeviceGetMemoryInfo");
    if (!init || !get_memory || init() != 0) return false;
    find_device = (nvml_find_device)os_symbol(library, "nvmlDeviceGetHandleByPciBusId_v2");
    return find_device != NULL;
}

void *nvml_open(const char *pci_bus_id) {
    /* Never by ordinal: NVML ignores CUDA_VISIBLE_DEVICES, and has an order of its own. */
    void *gpu = NULL;
    uint64_t bytes = 0;
    bool found = bind_library() && find_device(pci_bus_id, &gpu) == 0;
    return found && nvml_free_bytes(gpu, &bytes) ? gpu : NULL;
}

bool nvml_free_bytes(void *gpu, uint64_t *bytes) {
    nvml_memory memory;
    if (!gpu || get_memory(gpu, &memory) != 0) return false;
    *bytes = memory.free;
    return true;
}
