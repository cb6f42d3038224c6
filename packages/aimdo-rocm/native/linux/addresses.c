/* Device addresses on Linux, where they are the process's own, and freed ones come back. */
#include "../hip_api.h"

#define PATH_BYTES 4096

int hip_reserve(uint64_t size, uint64_t *address) {
    return cleared(hip.hipMemAddressReserve(address, size, 0, 0, 0));
}

int hip_unreserve(uint64_t address, uint64_t size) {
    return cleared(hip.hipMemAddressFree(address, size));
}

/* ROCm 7.2 and the 7.11 preview leave a CPU mapping of the page behind, and while that lasts,
 * releasing the page succeeds but frees nothing. Replacing it is harmless on other versions. */
void hip_after_unmap(uint64_t address, uint64_t size) { os_decommit((void *)address, size); }

static int (*unmap_in_hsa)(void *address, size_t size);

static int hook_unmap(void *address, size_t size) {
    int status = unmap_in_hsa(address, size);
    if (status == 0) hip_after_unmap((uintptr_t)address, size);
    return status;
}

/* HIP's stream-ordered pool unmaps by no public call, so the hook is below HIP, where it serves
 * torch's expandable segments too. Our own pages do not depend on it. */
int hip_hook_unmaps(void) {
    /* Not by name: another copy of HIP may have another HSA. */
    char path[PATH_BYTES];
    os_library_path(hip.library, path, sizeof path);
    const char *const modules[] = {path, NULL};
    if (!unmap_in_hsa)
        unmap_in_hsa = (int (*)(void *, size_t))os_symbol(hip.library, "hsa_amd_vmem_unmap");
    if (!unmap_in_hsa || !path[0]) return 0;
    return os_rebind_import(modules, "hsa_amd_vmem_unmap", (os_function)hook_unmap);
}

void hip_count_addresses(uint64_t size) { (void)size; }

void hip_drain_addresses(void) {}
