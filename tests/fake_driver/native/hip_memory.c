/* Device memory, where most of HIP's defects are. */
#include <stdlib.h>
#include <string.h>
#ifndef _WIN32
#include <errno.h>
#include <unistd.h>
#endif

#include "fake_hip.h"

/* Reservations are aligned to this, and to nothing larger. */
#define SKEW_BYTES 65536U
#define POOL_CHUNK_BYTES (32 * MIB)
#define WINDOWS_ADDRESS_BYTES (240 * GIB)

typedef struct ihipMemGenericAllocationHandle {
    uint64_t size, address;
    uint64_t reservation;
    _Atomic uint64_t enabled_at_ns;
    enum { UNMAPPED, MAPPED, LEFT_BEHIND } state;
    bool released;
    int descriptor;
    struct ihipMemGenericAllocationHandle *next;
} page;

typedef struct reservation {
    uint64_t address, size;
    struct reservation *next;
} reservation;

static os_mutex lock;
static page *pages;
static reservation *reservations;
static _Atomic uint64_t pool_grew_at_ns;

static hipError_t unlock_and_answer(int code) {
    os_unlock(&lock);
    return answer(code);
}

static page *mapped_at(const void *address) {
    page *found = pages;
    while (found && (found->state != MAPPED || (uintptr_t)address - found->address >= found->size))
        found = found->next;
    return found;
}

static bool is_readable(uint64_t address) {
#ifdef _WIN32
    (void)address;
    return false;
#else
    return access((const char *)address, F_OK) == 0 || errno != EFAULT;
#endif
}

/* In HIP 7.14 on Linux, each page holds a file open. */
static bool take_descriptor(page *holder) {
#ifndef _WIN32
    if (release_is(714, 714)) holder->descriptor = dup(STDERR_FILENO);
#endif
    return holder->descriptor >= 0;
}

static void discard(page *holder) {
#ifndef _WIN32
    if (holder && holder->descriptor > 0) close(holder->descriptor);
#endif
    free(holder);
}

static bool lacks_addresses(uint64_t size) {
    uint64_t wanted = fake_driver.own_bytes + size;
    os_lock(&lock);
    for (const reservation *next = reservations; next; next = next->next) wanted += next->size;
    os_unlock(&lock);
    return fake_driver.address_bytes && wanted > fake_driver.address_bytes;
}

/* A page is free only once it is released and the CPU's mapping of it has gone. */
static void reclaim(void) {
    for (page **link = &pages; *link;) {
        page *next = *link;
        if (next->state == LEFT_BEHIND && !fake_driver.stubborn_leak && !is_readable(next->address))
            next->state = UNMAPPED;
        if (next->state != UNMAPPED || !next->released) {
            link = &next->next;
            continue;
        }
        fake_free(next->size);
        *link = next->next;
        discard(next);
    }
}

static void replace_cpu_mappings(uint64_t address, uint64_t size) {
    for (page *next = pages; next; next = next->next) {
        if (next->state == LEFT_BEHIND && next->address - address < size) next->state = UNMAPPED;
    }
    reclaim();
}

bool loses_writes(const void *address) {
    os_lock(&lock);
    const page *found = mapped_at(address);
    uint64_t since_ns = found ? found->enabled_at_ns : pool_grew_at_ns;
    os_unlock(&lock);
    return os_now_ns() - since_ns < fake_driver.lossy_ns;
}

uintptr_t memory_behind(const void *address) {
    os_lock(&lock);
    const page *found = fake_driver.shared_pages ? mapped_at(address) : NULL;
    uintptr_t behind = (uintptr_t)address - (found ? found->address - found->reservation : 0);
    os_unlock(&lock);
    return behind & ~REGISTERED_BIT;
}

/* Stands for a kernel's write to that address, or with NULL to the pool's newest memory. */
EXPORT int fake_write_lands(const void *address) { return !loses_writes(address); }

API hipMemGetInfo(size_t *free_bytes, size_t *total) {
    int code = sim_begin("free_bytes");
    if (code) return answer(code);
    *total = sim.capacity_bytes;
    *free_bytes = (ON_WINDOWS ? *total - fake_driver.own_bytes : sim_free_bytes(0)) +
                  fake_driver.phantom_bytes;
    return answer(sim_end(0));
}

API hipMalloc(void **address, size_t size) {
    if (lacks_addresses(size)) return answer(hipErrorOutOfMemory);
    if (plugin_is_calling()) return answer(fake_allocate_real(size, (uint64_t *)address));
    *address = (void *)sim_token_for(size);
    return answer(fake_allocate(size));
}

static bool pool_maps_chunks(void) {
    return !ON_WINDOWS && !release_is(0, 699) && !is_switched_off("DEBUG_HIP_MEM_POOL_VMHEAP");
}

/* At its worst: what is idle lies in the wrong places. The real one does not survive a failure. */
static int allocate_chunks(uint64_t size) {
    uint64_t taken = ((size / POOL_CHUNK_BYTES) + 2) * POOL_CHUNK_BYTES;
    if (fake_allocate(taken)) {
        fake_violation();
        return hipErrorOutOfMemory;
    }
    fake_driver.pool_reserved_bytes += taken;
    fake_driver.pool_used_bytes += size;
    return 0;
}

API hipMallocAsync(void **address, size_t size, hipStream_t stream) {
    (void)stream;
    *address = (void *)sim_token_for(size);
    uint64_t before = fake_driver.pool_reserved_bytes;
    int code = pool_maps_chunks() ? allocate_chunks(size) : fake_allocate_pooled(size);
    if (fake_driver.pool_reserved_bytes > before) pool_grew_at_ns = os_now_ns();
    return answer(code);
}

API hipFree(void *address) {
    await_any_kernel();
    if (plugin_is_calling()) return answer(fake_free_real((uintptr_t)address));
    return answer(fake_free_address((uintptr_t)address, false));
}

API hipFreeAsync(void *address, hipStream_t stream) {
    (void)stream;
    return answer(fake_free_address((uintptr_t)address, true));
}

API hipDeviceGetMemPool(hipMemPool_t *pool, int device) {
    *pool = (hipMemPool_t)&fake_driver;
    return answer(device == SIM_ORDINAL ? 0 : fake_violation());
}

API hipMemPoolGetAttribute(hipMemPool_t pool, hipMemPoolAttr attribute, void *value) {
    bool reserved = attribute == hipMemPoolAttrReservedMemCurrent;
    *(uint64_t *)value = reserved ? fake_driver.pool_reserved_bytes : fake_driver.pool_used_bytes;
    return answer(
        pool && (reserved || attribute == hipMemPoolAttrUsedMemCurrent) ? 0 : fake_violation());
}

/* ROCm 7.2 to 7.12 leave the CPU's mapping of the page behind. */
static void unmap_in_hsa(page *unmapped) {
    bool leaks = !ON_WINDOWS && release_is(702, 712);
    unmapped->state = leaks || fake_driver.stubborn_leak ? LEFT_BEHIND : UNMAPPED;
#ifndef _WIN32
    if (leaks) hsa_amd_vmem_unmap((void *)unmapped->address, unmapped->size);
#endif
}

/* The pool's idle memory goes as one page would, by a route that passes no call of HIP's. */
API hipMemPoolTrimTo(hipMemPool_t pool, size_t kept_bytes) {
    if (!pool || kept_bytes) return answer(fake_violation());
    uint64_t size = fake_driver.pool_reserved_bytes - fake_driver.pool_used_bytes;
    page *idle = size ? malloc(sizeof *idle) : NULL;
    if (!idle) return answer(size ? hipErrorOutOfMemory : 0);
    fake_driver.pool_reserved_bytes -= size;
    os_lock(&lock);
    *idle = (page){size, (uintptr_t)os_reserve(size), .released = true, .next = pages};
    pages = idle;
    if (pool_maps_chunks()) unmap_in_hsa(idle);
    reclaim();
    return unlock_and_answer(0);
}

API hipMemGetAllocationGranularity(size_t *size, const hipMemAllocationProp *properties,
                                   hipMemAllocationGranularity_flags option) {
    (void)properties;
    (void)option;
    *size = ON_WINDOWS ? 256 * 1024 : 4096; /* older runtimes recommend their minimum */
    return answer(0);
}

API hipMemAddressReserve(void **address, size_t size, size_t alignment, void *hint,
                         unsigned long long flags) {
    (void)alignment;
    /* The real one crashes. Nothing that is freed comes back, and physical memory counts too. */
    bool exhausted = ON_WINDOWS && fake_driver.version < 71700000 &&
                     fake_driver.spent_address_bytes + size + fake_describe().capacity_bytes >
                         WINDOWS_ADDRESS_BYTES;
    if (hint || flags || exhausted) return answer(fake_violation());
    if (lacks_addresses(size)) return answer(hipErrorOutOfMemory);
    reservation *added = malloc(sizeof *added);
    int code = added ? sim_reserve(size + SKEW_BYTES, &added->address) : hipErrorOutOfMemory;
    if (code) {
        free(added);
        return answer(code);
    }
    fake_driver.spent_address_bytes += size;
    os_lock(&lock);
    *added = (reservation){added->address + SKEW_BYTES, size, reservations};
    reservations = added;
    *address = (void *)added->address;
    return unlock_and_answer(0);
}

API hipMemAddressFree(void *address, size_t size) {
    os_lock(&lock);
    reservation **link = &reservations;
    while (*link && (*link)->address != (uintptr_t)address) link = &(*link)->next;
    reservation *found = *link;
    if (!found) return unlock_and_answer(fake_violation());
    any_device_will_do(true);
    int code = sim_unreserve(found->address - SKEW_BYTES, size + SKEW_BYTES);
    any_device_will_do(false);
    if (code) return unlock_and_answer(code);
    replace_cpu_mappings(found->address, size);
    *link = found->next;
    free(found);
    return unlock_and_answer(0);
}

/* On the current device, whatever the properties say. */
API hipMemCreate(hipMemGenericAllocationHandle_t *handle, size_t size,
                 const hipMemAllocationProp *properties, unsigned long long flags) {
    if (flags || properties->type != hipMemAllocationTypePinned ||
        properties->location.type != hipMemLocationTypeDevice)
        return answer(fake_violation());
    page *added = calloc(1, sizeof *added);
    bool possible = added && !lacks_addresses(size) && take_descriptor(added);
    int code = possible ? fake_create_page(size, &added->size) : hipErrorOutOfMemory;
    if (code) {
        discard(added);
        return answer(code);
    }
    os_lock(&lock);
    added->next = pages;
    *handle = pages = added;
    return unlock_and_answer(0);
}

API hipMemRelease(hipMemGenericAllocationHandle_t handle) {
    int code = sim_begin("release_page");
    if (code) return answer(code);
    sim_end(0);
    os_lock(&lock);
    handle->released = true;
    reclaim();
    return unlock_and_answer(0);
}

API hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t *handle, void *address) {
    /* Only HIP 6 is known to take no reference. */
    if (fake_driver.version >= 70000000) return answer(fake_violation());
    os_lock(&lock);
    *handle = mapped_at(address);
    return unlock_and_answer(*handle ? 0 : hipErrorInvalidValue);
}

API hipMemMap(void *address, size_t size, size_t offset, hipMemGenericAllocationHandle_t handle,
              unsigned long long flags) {
    if (offset || flags) return answer(hipErrorInvalidValue);
    if (release_is(0, 713)) await_kernel_on(NULL);
    /* A failure goes unreported. */
    if (sim_map_page((uintptr_t)address, size, handle->size)) return answer(0);
    os_lock(&lock);
    replace_cpu_mappings((uintptr_t)address, size);
    const reservation *within = reservations;
    while ((uintptr_t)address - within->address >= within->size) within = within->next;
    handle->reservation = within->address;
    handle->address = (uintptr_t)address;
    handle->enabled_at_ns = 0;
    handle->state = MAPPED;
    return unlock_and_answer(0);
}

API hipMemSetAccess(void *address, size_t size, const hipMemAccessDesc *access, size_t count) {
    if (count != 1 || access->location.id != SIM_ORDINAL ||
        access->flags != hipMemAccessFlagsProtReadWrite)
        return answer(fake_violation());
    os_lock(&lock);
    page *found = mapped_at(address);
    int code = found ? 0 : hipErrorInvalidValue;
    /* The size is checked against the reservation's other mappings. */
    for (const page *next = pages; found && next; next = next->next) {
        if (next->state == MAPPED && next->reservation == found->reservation && next->size != size)
            code = hipErrorInvalidValue;
    }
    if (code || found->enabled_at_ns) return unlock_and_answer(code);
    code = sim_enable_page(NULL, (uintptr_t)address, size);
    if (!code) found->enabled_at_ns = os_now_ns();
    return unlock_and_answer(code);
}

static void harm_first_page(const page *unmapped) {
    if (unmapped->address == unmapped->reservation) return;
    /* The real one hangs, at the next use of the first page. */
    if (ON_WINDOWS && release_is(0, 701)) fake_violation();
    const page *first = mapped_at((void *)unmapped->reservation);
    if (first && fake_driver.misplaced_unmap) memset((void *)first->address, 0, first->size);
}

API hipMemUnmap(void *address, size_t size) {
    /* The real one crashes, as it asks the other GPU about access. */
    if (ON_WINDOWS && release_is(714, 715) && !fake_driver.other_gpu_hidden) fake_violation();
    if (release_is(0, 713))
        await_kernel_on(NULL);
    else
        await_any_kernel();
    os_lock(&lock);
    page *found = mapped_at(address);
    /* HIP 6 crashes. */
    if (!found)
        return unlock_and_answer(fake_driver.version < 70000000 ? fake_violation()
                                                                : hipErrorInvalidValue);
    int code = sim_unmap_page((uintptr_t)address, size);
    /* From 7.14, a failure reads as if nothing had been mapped. */
    if (code) return unlock_and_answer(release_is(0, 713) ? code : hipErrorInvalidValue);
    harm_first_page(found);
    unmap_in_hsa(found);
    return unlock_and_answer(0);
}
