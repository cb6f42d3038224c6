/* Simulated device pages, page-locked host spans, and copies between them. */
#include <stdlib.h>
#include <string.h>

#include "base/spans.h"
#include "sim.h"

/* NaN in every floating-point format, so a read of memory that was never written shows. */
#define GARBAGE 0xFF

enum { MAPPING_ENABLED = 1 };

static spans reservations, mappings, locked_spans;

static bool contains(const span *outer, uint64_t address, uint64_t size) {
    return outer && outer->address <= address && address + size <= outer->address + outer->size;
}

static int add_span(spans *set, uint64_t address, uint64_t size) {
    return spans_add(set, address, size) ? DRIVER_OK : DRIVER_OUT_OF_MEMORY;
}

static bool is_accessible(uint64_t address, uint64_t size) {
    for (uint64_t at = address; at < address + size;) {
        const span *mapping = spans_find(&mappings, at, 1);
        if (!mapping || mapping->tag != MAPPING_ENABLED) return false;
        at = mapping->address + mapping->size;
    }
    return true;
}

sim_host_kind sim_classify_host(const void *address, uint64_t size) {
    const span *locked = spans_find(&locked_spans, (uintptr_t)address, size);
    if (!locked) return HOST_PAGEABLE;
    if (!contains(locked, (uintptr_t)address, size)) return HOST_STRADDLING;
    return locked->tag == HOST_LOCKED_FILE ? HOST_LOCKED_FILE : HOST_LOCKED;
}

void sim_perform_copy(sim_copy copy) {
    if (!copy.size) return;
    bool source_gone = copy.source_kind != HOST_PAGEABLE &&
                       sim_classify_host(copy.source, copy.size) != copy.source_kind;
    if (source_gone || (copy.device_address && !is_accessible(copy.device_address, copy.size)))
        sim_violation();
    else if (copy.source_kind == HOST_LOCKED_FILE) /* a GPU survives the file's shrinking */
        os_copy_mapped(copy.destination, copy.source, copy.size);
    else
        memcpy(copy.destination, copy.source, copy.size);
}

int sim_reserve(uint64_t size, uint64_t *address) {
    int code = sim_begin("reserve");
    if (code) return code;
    void *reserved = os_reserve(size);
    code = reserved ? add_span(&reservations, (uintptr_t)reserved, size) : DRIVER_OUT_OF_MEMORY;
    if (code && reserved) os_unreserve(reserved, size);
    if (code) return sim_end(code);
    sim.reservations++;
    *address = (uintptr_t)reserved;
    return sim_end(DRIVER_OK);
}

int sim_unreserve(uint64_t address, uint64_t size) {
    int code = sim_begin("unreserve");
    if (code) return code;
    if (spans_find(&mappings, address, size) || spans_remove(&reservations, address) != size)
        return sim_end(sim_violation());
    os_unreserve((void *)address, size);
    sim.reservations--;
    return sim_end(DRIVER_OK);
}

/* A page's bytes live in its mapping, so its handle need only remember its size. */
int sim_create_page(const driver_device *device, uint64_t size, uint64_t *handle) {
    int code = sim_begin("create_page");
    if (code) return code;
    if (size % device->granularity_bytes) return sim_end(sim_violation());
    if (!sim_take(sim_card, size)) return sim_end(DRIVER_OUT_OF_MEMORY);
    *handle = size;
    return sim_end(DRIVER_OK);
}

int sim_release_page(uint64_t handle) {
    int code = sim_begin("release_page");
    if (code) return code;
    sim_give(sim_card, handle);
    return sim_end(DRIVER_OK);
}

int sim_map_page(uint64_t address, uint64_t size, uint64_t handle) {
    int code = sim_begin("map_page");
    if (code) return code;
    if (handle != size || spans_find(&mappings, address, size) ||
        !contains(spans_find(&reservations, address, size), address, size))
        return sim_end(sim_violation());
    return sim_end(add_span(&mappings, address, size));
}

static bool make_accessible(span *mapping) {
    void *memory = (void *)mapping->address;
    if (!os_commit(memory, mapping->size)) return false;
    os_prefer_huge_pages(memory, mapping->size); /* or filling it is most of a test's time */
    memset(memory, GARBAGE, mapping->size);
    mapping->tag = MAPPING_ENABLED;
    return true;
}

int sim_allocate(uint64_t size, uint64_t *address) {
    int code = sim_begin("allocate");
    if (code) return code;
    if (!sim_take(sim_card, size)) return sim_end(DRIVER_OUT_OF_MEMORY);
    void *memory = os_reserve(size);
    *address = (uintptr_t)memory;
    if (memory && add_span(&mappings, *address, size) == DRIVER_OK &&
        make_accessible(spans_find(&mappings, *address, size)))
        return sim_end(DRIVER_OK);
    spans_remove(&mappings, *address);
    if (memory) os_unreserve(memory, size);
    sim_give(sim_card, size);
    return sim_end(DRIVER_OUT_OF_MEMORY);
}

int sim_free(uint64_t address, uint64_t *size) {
    int code = sim_begin("free");
    if (code) return code;
    *size = spans_remove(&mappings, address);
    if (!*size) return sim_end(sim_violation());
    os_unreserve((void *)address, *size);
    sim_give(sim_card, *size);
    return sim_end(DRIVER_OK);
}

int sim_enable_page(const driver_device *device, uint64_t address, uint64_t size) {
    (void)device;
    int code = sim_begin("enable_page");
    if (code) return code;
    span *mapping = spans_find(&mappings, address, size);
    if (!contains(mapping, address, size)) return sim_end(sim_violation());
    return sim_end(make_accessible(mapping) ? DRIVER_OK : DRIVER_OUT_OF_MEMORY);
}

int sim_unmap_page(uint64_t address, uint64_t size) {
    int code = sim_begin("unmap_page");
    if (code) return code;
    if (spans_remove(&mappings, address) != size) return sim_end(sim_violation());
    return sim_end(os_decommit((void *)address, size) ? DRIVER_OK : SIM_INVALID_VALUE);
}

static int add_locked(const void *address, uint64_t size) {
    if (sim_classify_host(address, size) != HOST_PAGEABLE) return SIM_ALREADY_LOCKED;
    if (sim.lock_limit_bytes && sim.locked_host_bytes + size > sim.lock_limit_bytes) {
        sim.refused_locks++;
        return DRIVER_OUT_OF_MEMORY;
    }
    int code = add_span(&locked_spans, (uintptr_t)address, size);
    if (code == DRIVER_OK) sim.locked_host_bytes += size;
    return code;
}

static int remove_locked(const void *address) {
    uint64_t size = spans_remove(&locked_spans, (uintptr_t)address);
    sim.locked_host_bytes -= size;
    sim.loose_locks += !size;
    return size ? DRIVER_OK : SIM_NOT_LOCKED;
}

static int lock_span(void *address, uint64_t size, sim_host_kind kind) {
    int code = sim_begin("lock_host");
    if (code) return code;
    sim.loose_locks += ((uintptr_t)address | size) % os_page_bytes() != 0;
    if (kind == HOST_LOCKED_FILE) code = sim_failure_of("lock_read_only");
    if (code == DRIVER_OK) code = add_locked(address, size);
    if (code == DRIVER_OK) spans_find(&locked_spans, (uintptr_t)address, size)->tag = kind;
    return sim_end(code);
}

int sim_lock_host(void *address, uint64_t size) { return lock_span(address, size, HOST_LOCKED); }

int sim_lock_read_only(void *address, uint64_t size) {
    return lock_span(address, size, HOST_LOCKED_FILE);
}

int sim_unlock_host(void *address) {
    int code = sim_begin("unlock_host");
    return code ? code : sim_end(remove_locked(address));
}

int sim_locate_locked(void *address, uint64_t *on_device) {
    int code = sim_begin("locate_locked");
    if (code) return code;
    *on_device = (uintptr_t)address;
    return sim_end(sim_classify_host(address, 1) == HOST_PAGEABLE ? SIM_NOT_LOCKED : DRIVER_OK);
}

int sim_allocate_locked(uint64_t size, void **address) {
    int code = sim_begin("allocate_locked");
    if (code) return code;
    void *allocated = os_reserve(size);
    if (!allocated) return sim_end(DRIVER_OUT_OF_MEMORY);
    code = os_commit(allocated, size) ? add_locked(allocated, size) : DRIVER_OUT_OF_MEMORY;
    if (code) {
        os_unreserve(allocated, size);
        return sim_end(code);
    }
    os_keep_from_children(allocated, size); /* as AMD's runtime does */
    *address = allocated;
    sim.allocated_host_bytes += size;
    return sim_end(DRIVER_OK);
}

int sim_free_locked(void *address) {
    int code = sim_begin("free_locked");
    if (code) return code;
    uint64_t before = sim.locked_host_bytes;
    code = remove_locked(address);
    uint64_t size = before - sim.locked_host_bytes;
    sim.allocated_host_bytes -= size;
    if (size) os_unreserve(address, size);
    return sim_end(code);
}
