#include "transfer/mirror.h"

#include <string.h>

#include "host/file_check.h"
#include "transfer/graph_reads.h"
#include "transfer/lease_table.h"
#include "transfer/pagelock.h"

static void count_mirrored(aimdo_weight *weight, int64_t bytes) {
    weight->set->locked_bytes += (uint64_t)bytes;
    weight->set->transfer->locked_bytes += (uint64_t)bytes;
}

bool mirror_make(aimdo_weight *weight) {
    if (weight->mirror) return true;
    if (!pagelock_has_room(weight->set->transfer, weight->host.size)) return false;
    void *mirror = NULL;
    int code;
    RETRY(code, driver.allocate_locked(weight->host.size, &mirror));
    if (code != DRIVER_OK) return false;
    weight->mirror = mirror;
    weight->mirror_was_filled = weight->mirror_is_true = false;
    count_mirrored(weight, (int64_t)weight->host.size);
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

int mirror_fill(aimdo_weight *weight) {
    if (weight->mirror_is_true) return AIMDO_OK;
    int status = weight->mirror_was_filled ? transfer_fence(weight->set->transfer) : AIMDO_OK;
    if (status == AIMDO_OK) status = copy_source(weight->host, weight->mirror);
    weight->mirror_was_filled = true;
    weight->mirror_is_true = status == AIMDO_OK;
    return status;
}

int mirror_release(aimdo_weight *weight) {
    if (!weight->mirror || lease_is_held(weight)) return AIMDO_OK;
    int status = transfer_fence(weight->set->transfer);
    if (status == AIMDO_OK) status = graphs_lose(weight, PLACE_MIRROR, WHY_UNLOCKED);
    if (status != AIMDO_OK) return status;
    int code;
    RETRY(code, driver.free_locked(weight->mirror));
    if (code != DRIVER_OK) return check_driver(code, "free page-locked memory");
    weight->mirror = NULL;
    count_mirrored(weight, -(int64_t)weight->host.size);
    return AIMDO_OK;
}

int mirrors_release(transfer *engine, uint64_t bytes) {
    int status = AIMDO_OK;
    for (aimdo_weights *set = engine->sets; set; set = set->next) {
        for (uint64_t i = 0; i < set->count && status == AIMDO_OK; i++) {
            if (!set->weights[i]->graph_reads || engine->locked_bytes > bytes)
                status = mirror_release(set->weights[i]);
        }
    }
    return status;
}
