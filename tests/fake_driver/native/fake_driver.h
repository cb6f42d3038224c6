/* What the fake drivers share. Each puts a vendor's real interface, compiled against that vendor's
 * header, in front of the simulated device. Misuse counts as the simulator's violations.
 *
 * There are two GPUs. The simulator is the second, so that code which forgets to make it current,
 * or finds it by ordinal in another library, shows. */
#ifndef AIMDO_FAKE_DRIVER_H
#define AIMDO_FAKE_DRIVER_H

#include <stdatomic.h>

#include "sim.h"

#define EXPORT AIMDO_EXPORT
#define MIB (1ULL << 20U)
#define GIB (1ULL << 30U)
#define SIM_ORDINAL 1
#define SIM_LUID "sim-luid"
#define SIM_PCI_BUS_ID "0000:C3:00.0"
#define SIM_PAGE_BYTES (2 * MIB)

#ifdef _WIN32
static const bool ON_WINDOWS = true;
#else
static const bool ON_WINDOWS = false;
#endif

/* Tests read and write this directly; tests/fake_driver/runtime.py declares the same. */
typedef struct fake_state {
    /* What the machine is like. */
    _Atomic uint64_t version, gfx, integrated, no_virtual_memory, tcc, wrong_luid;
    _Atomic uint64_t locks_read_only; /* NVIDIA's does on Linux, on most cards */
    _Atomic uint64_t locked_offset;   /* from registered memory to its address on the device */
    _Atomic uint64_t lossy_ns;        /* fresh mappings lose writes for this long */
    _Atomic uint64_t stubborn_leak;   /* unmapped memory stays taken, whatever is done about it */
    _Atomic uint64_t phantom_bytes;   /* reported as free on top of what is */
    _Atomic uint64_t budget_bytes;    /* Windows' for this process; 0 for all that there is */
    _Atomic uint64_t dedicated_bytes;
    _Atomic uint64_t desktop_bytes;    /* graphics clients', which only the kernel counts */
    _Atomic uint64_t usage_lags;       /* the kernel goes on counting what is freed */
    _Atomic uint64_t address_bytes;    /* WSL's pool, for reservations and allocations alike */
    _Atomic uint64_t shared_pages;     /* a reservation's mappings are all the same memory */
    _Atomic uint64_t misplaced_unmap;  /* it wipes the reservation's first page */
    _Atomic uint64_t other_gpu_hidden; /* from the count of GPUs; ordinals stay as they are */
    _Atomic uint64_t unjoined;         /* a capture ends with work on another stream */
    /* What has happened. */
    _Atomic uint64_t own_bytes; /* taken by this process */
    _Atomic uint64_t peak_spilled_bytes, pool_reserved_bytes, pool_used_bytes;
    _Atomic uint64_t spent_address_bytes, blocking_uploads, lagging_bytes;
    _Atomic uint64_t host_page_bytes;    /* of pages that are in RAM, on NVIDIA */
    _Atomic uint64_t non_coherent_bytes; /* of host memory on which all atomics work, on AMD */
} fake_state;

EXPORT extern fake_state fake_driver;

int fake_violation(void);
aimdo_sim_info fake_describe(void);
void fake_count_own(int64_t bytes);
/* What torch's native allocator takes, and a stream-ordered pool. Both are given back by count. */
int fake_allocate(uint64_t size);
EXPORT void fake_free(uint64_t size);
int fake_allocate_pooled(uint64_t size);
/* Or by address. */
int fake_free_address(uint64_t address, bool pooled);
/* Memory that can be used, for the plugin's own plain allocations. */
int fake_allocate_real(uint64_t size, uint64_t *address);
int fake_free_real(uint64_t address);
int fake_create_page(uint64_t size, uint64_t *handle);
int fake_release_page(uint64_t handle);
/* For the stand-ins for DXGI, NVML and sysfs. */
EXPORT uint64_t fake_used_bytes(void);
EXPORT uint64_t fake_budget_bytes(void);
EXPORT uint64_t fake_free_bytes(void);
EXPORT os_budget fake_shared_budget(void);

#endif
