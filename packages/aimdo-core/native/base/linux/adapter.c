/* What Linux knows about a GPU. It has no budget to give. */
#define _GNU_SOURCE
#include <ctype.h>

#include "base/linux/kernel_files.h"
#include "base/os.h"

void os_adapter_find(const os_adapter_id *id, os_adapter *adapter) {
    /* WSL's GPUs are Windows', with no DXGI to ask. */
    char release[KERNEL_LINE_BYTES];
    bool wsl =
        kernel_line("/proc/sys/kernel/osrelease", "", release) && strcasestr(release, "microsoft");

    char path[KERNEL_LINE_BYTES];
    (void)snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/mem_info_vram_total",
                   id->pci_bus_id);
    for (char *letter = path; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);
    *adapter = (os_adapter){.spills = wsl, .dedicated_bytes = kernel_number(path, "")};
}

bool os_adapter_budget(const os_adapter *adapter, os_budget *reading) {
    (void)adapter;
    (void)reading;
    return false;
}
