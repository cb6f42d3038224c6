/* What Linux knows about a GPU. It has no budget to give. */
#define _GNU_SOURCE
#include <ctype.h>

#include "base/linux/kernel_files.h"
#include "base/os.h"

/* Only amdgpu has these files. */
static void sysfs_path(const os_adapter_id *id, const char *name, char path[KERNEL_LINE_BYTES]) {
    (void)snprintf(path, KERNEL_LINE_BYTES, "/sys/bus/pci/devices/%s/%s", id->pci_bus_id, name);
    for (char *letter = path; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);
}

void os_adapter_find(const os_adapter_id *id, os_adapter *adapter) {
    /* WSL's GPUs are Windows', with no DXGI to ask. */
    char release[KERNEL_LINE_BYTES];
    bool wsl =
        kernel_line("/proc/sys/kernel/osrelease", "", release) && strcasestr(release, "microsoft");

    char path[KERNEL_LINE_BYTES];
    sysfs_path(id, "mem_info_vram_total", path);
    *adapter = (os_adapter){.is_paged = wsl, .dedicated_bytes = kernel_number(path, "")};
}

bool os_adapter_budget(const os_adapter *adapter, os_memory_kind kind, os_budget *reading) {
    (void)adapter;
    (void)kind;
    (void)reading;
    return false;
}

bool os_adapter_usage(const os_adapter_id *id, uint64_t *used_bytes) {
    char path[KERNEL_LINE_BYTES];
    char line[KERNEL_LINE_BYTES];
    sysfs_path(id, "mem_info_vram_used", path);
    if (!kernel_line(path, "", line)) return false;
    *used_bytes = strtoull(line, NULL, 10);
    return true;
}
