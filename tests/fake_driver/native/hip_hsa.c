/* The one call of the HSA runtime that the plugin hooks. HIP imports it, on Linux. */
#include <sys/mman.h>

#include "fake_hip.h"

/* A readable page stands for the CPU's mapping that is left behind. */
EXPORT int hsa_amd_vmem_unmap(void *address, size_t size) {
    return mprotect(address, size, PROT_READ);
}
