/* Weights are page-locked where they lie: moving them to huge pages makes uploads no faster. */
#include "transfer/pagelock.h"

#include <string.h>

#include "transfer/graph_reads.h"
#include "transfer/lock_limit.h"
#include "transfer/locked_block.h"
#include "transfer/locked_copy.h"
#include "transfer/locked_file.h"
#include "transfer/written.h"

static uint64_t edges_bytes(const aimdo_weight *weight, uint64_t inner_bytes) {
    return round_up(weight->host.size - inner_bytes, os_page_bytes());
}

static void count_locked(aimdo_weight *weight, int64_t bytes) {
    weight->set->locked_bytes += (uint64_t)bytes;
    weight->set->transfer->locked_bytes += (uint64_t)bytes;
    if (weight->host.file) ram_count(RAM_FILE_PAGES, bytes);
}

/* Without this, every prefetch would hold the host until the ring's slot was free. */
static void lock_edges(aimdo_weight *weight) {
    uint64_t size = edges_bytes(weight, weight->locked.size);
    char *edges = os_reserve(size);
    if (!edges) return;
    if (!os_commit(edges, size) || driver.lock_host(edges, size) != DRIVER_OK) {
        os_unreserve(edges, size);
        return;
    }
    uint64_t head = (uint64_t)(weight->locked.address - weight->host.address);
    uint64_t tail = head + weight->locked.size;
    memcpy(edges, weight->host.address, head);
    memcpy(edges + head, weight->host.address + tail, weight->host.size - tail);
    weight->locked.edges = edges;
    count_locked(weight, (int64_t)size);
}

/* A refusal says nothing of the driver's limit: some file systems' pages cannot be locked. */
static void lock_file(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    /* On an integrated GPU, what is worth the RAM is worth keeping resident. */
    if (engine->device->hardware.integrated) return;
    file_run run = {weight->host.file, weight->host.file_offset, weight->host.size};
    uint64_t size = locked_file_bytes(engine, run);
    weight->lock_refused = !size;
    if (weight->lock_refused || !lock_limit_has_room(engine, RAM_FILE_PAGES, size)) return;
    bool of_copy = file_is_copied(run.file);
    void *mapping = NULL;
    /* Or one missing page has megabytes read around it, which push the next weight out. */
    int code = locked_file_create(run, weight->set->ram_is_short, &mapping);
    if (code == DRIVER_OK) {
        weight->locked = (locked_part){mapping, size, .of_copy = of_copy};
        count_locked(weight, (int64_t)size);
        return;
    }
    weight->lock_refused = code != DRIVER_CAPTURING;
}

/* Drivers give several codes when they have no more to lock. HIP's is "invalid value". */
static void note_refusal(aimdo_weight *weight, int code, uint64_t size) {
    transfer *engine = weight->set->transfer;
    if (code == DRIVER_OUT_OF_MEMORY) {
        lock_limit_note_refusal(engine);
    } else if (code == DRIVER_ALREADY_LOCKED || code == DRIVER_NOT_SUPPORTED ||
               locked_block_try(engine, size)) {
        weight->lock_refused = true;
        device_notice(engine->device, AIMDO_NOTICE_LOCK_REFUSED);
    }
}

static void lock_memory(aimdo_weight *weight) {
    transfer *engine = weight->set->transfer;
    /* The first byte stays outside, so that its owner can still copy the whole weight. */
    uint64_t page_bytes = os_page_bytes();
    uintptr_t begin = round_up((uintptr_t)weight->host.address + 1, page_bytes);
    uintptr_t end = ((uintptr_t)weight->host.address + weight->host.size) / page_bytes * page_bytes;
    if (weight->writable) { /* it has its pages to itself */
        begin = (uintptr_t)weight->host.address;
        end = begin + weight->host.size;
    }
    if (end <= begin) return;
    uint64_t size = end - begin;
    bool needs_edges = driver.unlocked_uploads_block && !weight->writable;
    uint64_t needed = size + (needs_edges ? edges_bytes(weight, size) : 0);
    if (!lock_limit_has_room(engine, RAM_PROGRAMS, needed)) return;

    int code = driver.lock_host((void *)begin, round_up(size, page_bytes));
    if (code != DRIVER_OK) {
        if (code != DRIVER_CAPTURING) note_refusal(weight, code, size);
        return;
    }
    weight->locked = (locked_part){.address = (const char *)begin, .size = size};
    count_locked(weight, (int64_t)size);
    if (needs_edges) lock_edges(weight);
}

void pagelock_weight(aimdo_weight *weight) {
    /* Those pages now belong to the file's writer. */
    if (weight->host.file && file_is_copied(weight->host.file) && !weight->locked.of_copy)
        pagelock_release(weight);
    if (weight->locked.size || weight->lock_refused || locked_copy_stands_for_file(weight)) return;
    (weight->host.file ? lock_file : lock_memory)(weight);
}

bool pagelock_whole(aimdo_weight *weight) {
    pagelock_weight(weight);
    const locked_part *locked = &weight->locked;
    if (weight->host.file)
        return locked->size && (locked->of_copy || !file_is_copied(weight->host.file));
    if (!locked->size || weight->locked_by_owner || weight->writable) return locked->size;
    if (!locked->edges &&
        lock_limit_has_room(weight->set->transfer, RAM_PROGRAMS, edges_bytes(weight, locked->size)))
        lock_edges(weight);
    return locked->edges != NULL;
}

static int unlock(aimdo_weight *weight, const char *address, uint64_t size) {
    os_mutex *resize = &weight->set->transfer->device->resize;
    int code;
    if (weight->writable) os_lock(resize); /* an eviction may be writing it back */
    RETRY(code, driver.unlock_host((void *)address));
    if (weight->writable) os_unlock(resize);
    if (code == DRIVER_OK) count_locked(weight, -(int64_t)size);
    return check_driver(code, "unlock host memory");
}

int pagelock_release(aimdo_weight *weight) {
    locked_part *locked = &weight->locked;
    if (!locked->size || weight->locked_by_owner) return AIMDO_OK;
    uint64_t size = locked->edges ? edges_bytes(weight, locked->size) : 0;
    int status = graphs_lose(weight, PLACE_SOURCE, WHY_UNLOCKED);
    if (status == AIMDO_OK) status = written_await(weight);
    if (status == AIMDO_OK) status = upload_drain(&weight->set->transfer->uploads);
    if (status == AIMDO_OK && locked->edges) status = unlock(weight, locked->edges, size);
    if (status != AIMDO_OK) return status;
    if (locked->edges) os_unreserve(locked->edges, size);
    locked->edges = NULL;
    status = unlock(weight, locked->address, locked->size);
    if (status == AIMDO_OK && weight->host.file) os_unmap((void *)locked->address, locked->size);
    if (status == AIMDO_OK) locked->size = 0;
    return status;
}
