/* Stands for NVML. */
#define NVML_LIB_EXPORT
#include <nvml.h>
#include <string.h>

#include "../fake_driver.h"

static bool initialised;

nvmlReturn_t nvmlInit_v2(void) {
    initialised = true;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *id, nvmlDevice_t *device) {
    if (!initialised) return NVML_ERROR_UNINITIALIZED;
    memset((void *)device, 1, sizeof *device);
    return strcmp(id, SIM_PCI_BUS_ID) == 0 ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    (void)device;
    *memory = (nvmlMemory_t){.free = fake_free_bytes()};
    return NVML_SUCCESS;
}
