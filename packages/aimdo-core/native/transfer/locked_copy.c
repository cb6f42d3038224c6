#include "transfer/locked_copy.h"

#include <string.h>

#include "host/file_check.h"
#include "transfer/graph_reads.h"
#include "transfer/lease_table.h"
#include "transfer/pagelock.h"

static void count_locked(aimdo_weight *weight, int64_t bytes) {
    weight->set->locked_bytes += (uint64_t)bytes;
    weight->set->transfer->locked_bytes += (uint64_t)bytes;
}

bool locked_copy_make(aimdo_weight *weight) {
    if (weight->locked_copy) return true;
    if (!pagelock_has_room(weight->set->transfer, weight->host.size)) return false;
    void *copy = NULL;
    int code;
    RETRY(code, driver.allocate_locked(weight->host.size, &copy));
    if (code != DRIVER_OK) return false;
    weight->locked_copy = copy;
    weight->locked_copy_was_filled = weight->locked_copy_is_current = false;
    count_locked(weight, (int64_t)weight->host.size);
    return true;
}

static int copy_source(host_source source, char *destination) {
    if (!source.file) {
        memcpy(destination, source.address, source.size);
        return AIMDO_OK;
    }
    int status = file_read(source.file, source.file_offset, source.size, destination);
    return status == AIMDO_OK ? file_check_unchanged(source.file) : status;
}

int locked_copy_fill(aimdo_weight *weight) {
    if (weight->locked_copy_is_current) return AIMDO_OK;
    int status = weight->locked_copy_was_filled ? transfer_fence(weight->set->transfer) : AIMDO_OK;
    if (status == AIMDO_OK) status = copy_source(weight->host, weight->locked_copy);
    weight->locked_copy_was_filled = true;
    weight->locked_copy_is_current = status == AIMDO_OK;
    return status;
}

int locked_copy_release(aimdo_weight *weight) {
    if (!weight->locked_copy || lease_is_held(weight)) return AIMDO_OK;
    int status = transfer_fence(weight->set->transfer);
    if (status == AIMDO_OK) status = graphs_lose(weight, PLACE_LOCKED_COPY, WHY_UNLOCKED);
    if (status != AIMDO_OK) return status;
    int code;
    RETRY(code, driver.free_locked(weight->locked_copy));
    if (code != DRIVER_OK) return check_driver(code, "free page-locked memory");
    weight->locked_copy = NULL;
    count_locked(weight, -(int64_t)weight->host.size);
    return AIMDO_OK;
}

int locked_copies_release(transfer *engine, uint64_t bytes) {
    int status = AIMDO_OK;
    for (aimdo_weights *set = engine->sets; set; set = set->next) {
        for (uint64_t i = 0; i < set->count && status == AIMDO_OK; i++) {
            if (!set->weights[i]->graph_reads || engine->locked_bytes > bytes)
                status = locked_copy_release(set->weights[i]);
        }
    }
    return status;
}
