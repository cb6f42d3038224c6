#include "transfer/locked_copy.h"

#include "host/file_check.h"
#include "transfer/graph_reads.h"
#include "transfer/lease_table.h"
#include "transfer/locked_block.h"
#include "transfer/written.h"

bool locked_copy_make(aimdo_weight *weight) {
    if (weight->copy.address) return true;
    uint64_t size = weight_skew(weight) + weight->host.size;
    if (!locked_block_create(weight->set->transfer, RAM_COPY, size, &weight->copy)) return false;
    os_keep_from_children(weight->copy.address, weight->copy.locked_bytes);
    weight->copy_was_filled = weight->copy_is_current = false;
    weight->set->locked_bytes += weight->copy.locked_bytes;
    return true;
}

uint64_t locked_copy_make_for_kernels(aimdo_weight *weight) {
    return locked_copy_make(weight) ? locked_copy_on_device(weight) : 0;
}

int locked_copy_fill(aimdo_weight *weight) {
    if (weight->copy_is_current) return AIMDO_OK;
    host_source source = weight->host;
    source.cold = weight->set->ram_is_short; /* or it would have two places in RAM */
    int status = weight->copy_was_filled ? transfer_fence(weight->set->transfer) : AIMDO_OK;
    if (status == AIMDO_OK) status = written_bring_back(weight);
    if (status == AIMDO_OK) status = host_source_read(&source, locked_copy_on_host(weight));
    if (status == AIMDO_OK && weight->host.file) status = file_check_unchanged(weight->host.file);
    weight->copy_was_filled = true;
    weight->copy_is_current = status == AIMDO_OK;
    return status;
}

bool locked_copy_stands_for_file(const aimdo_weight *weight) {
    return weight->host.file && weight->copy.address && weight->copy_is_current;
}

bool locked_copy_is_unread(const aimdo_weight *weight) {
    return !weight->graph_reads && (weight->embedding || !locked_copy_stands_for_file(weight));
}

int locked_copy_release(aimdo_weight *weight) {
    uint64_t size = weight->copy.locked_bytes;
    if (!size || lease_is_held(weight)) return AIMDO_OK;
    int status = transfer_fence(weight->set->transfer);
    if (status == AIMDO_OK) status = graphs_lose(weight, PLACE_LOCKED_COPY, WHY_UNLOCKED);
    if (status == AIMDO_OK) status = locked_block_free(weight->set->transfer, &weight->copy);
    if (status == AIMDO_OK) weight->set->locked_bytes -= size;
    return status;
}
