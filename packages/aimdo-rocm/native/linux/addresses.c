/* Device addresses on Linux, where they are the process's own, and freed ones come back. */
#include "../hip_api.h"

int hip_reserve(uint64_t size, uint64_t *address) {
    return cleared(hip.hipMemAddressReserve(address, size, 0, 0, 0));
}

int hip_unreserve(uint64_t address, uint64_t size) {
    return cleared(hip.hipMemAddressFree(address, size));
}

/* ROCm 7.2 and the 7.11 preview leave a CPU mapping of the page behind, and while that lasts,
 * releasing the page succeeds but frees nothing. Replacing it is harmless on other versions. */
void hip_after_unmap(uint64_t address, uint64_t size) { os_decommit((void *)address, size); }

void hip_count_addresses(uint64_t size) { (void)size; }

void hip_drain_addresses(void) {}
