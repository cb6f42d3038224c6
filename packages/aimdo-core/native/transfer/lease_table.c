#include "transfer/lease_table.h"

#include <string.h>

#include "device/hazard.h"
#include "residency/vbar.h"
#include "transfer/written.h"

bool lease_is_at_home(const aimdo_weight *weight, uint64_t address) {
    return address == vbar_address_of(weight->set->vbar, weight->offset);
}

int lease_unpin(ring *ring, aimdo_weight *weight, uint64_t address, void *stream) {
    if (lease_is_at_home(weight, address))
        return aimdo_vbar_unpin(weight->set->vbar, weight->offset, weight->size);
    return address == locked_copy_on_device(weight) ? AIMDO_OK
                                                    : ring_release(ring, address, stream);
}

bool lease_is_held(const aimdo_weight *weight) {
    const transfer *engine = weight->set->transfer;
    for (uint64_t i = 0; i < engine->lease_count; i++) {
        if (engine->leases[i].weight == weight) return true;
    }
    return hazard_revoke_over(weight->set->vbar->address + weight->offset, weight->size);
}

bool lease_will_write(const aimdo_weight *weight) {
    const transfer *engine = weight->set->transfer;
    for (uint64_t i = 0; i < engine->lease_count; i++) {
        if (engine->leases[i].weight == weight && engine->leases[i].writes) return true;
    }
    return false;
}

void lease_add(transfer *engine, lease_record record) {
    record.thread = aimdo_thread_number();
    record.weight->set->lease_count++;
    engine->leases_granted++;
    engine->leases[engine->lease_count++] = record;
}

void lease_remove(transfer *engine, lease_record *record) {
    record->weight->set->lease_count--;
    size_t later = (size_t)(engine->leases + --engine->lease_count - record);
    memmove(record, record + 1, later * sizeof *record);
}

int lease_end(transfer *engine, lease_record *record, void *stream) {
    lease_record ended = *record;
    lease_remove(engine, record);
    bool captured = ended.ring != &engine->ring;
    bool at_home = ended.writes && lease_is_at_home(ended.weight, ended.address);
    int written =
        ended.writes ? written_conclude(ended.weight, ended.address, at_home, &stream) : AIMDO_OK;
    if (captured) device_set_recording(true);
    int status = lease_unpin(ended.ring, ended.weight, ended.address, stream);
    if (captured) device_set_recording(false);
    return written == AIMDO_OK ? status : written;
}

lease_record *lease_find_own(transfer *engine, const aimdo_weight *weight, uint64_t address) {
    uint64_t thread = aimdo_thread_number();
    for (uint64_t i = engine->lease_count; i--;) {
        lease_record *record = &engine->leases[i];
        if (record->weight == weight && record->address == address && record->thread == thread)
            return record;
    }
    return NULL;
}

static int note_write(aimdo_weight *weight, uint64_t address, void *stream) {
    if (weight->closed) return fail(AIMDO_CLOSED, "the weight has been moved");
    lease_record *record = lease_find_own(weight->set->transfer, weight, address);
    if (!record || !weight->writable) return fail(AIMDO_MISUSE, "that lease cannot be written to");
    record->writes = true;
    record->stream = stream;
    /* An optimiser begins where the backward pass ended, which is no reason for a larger ring. */
    if (weight->resent) weight->set->resent_bytes -= weight->host.size;
    weight->resent = false;
    return AIMDO_OK;
}

int aimdo_weight_will_write(aimdo_weight *weight, uint64_t address, void *stream) {
    os_lock(&weight->set->transfer->lock);
    int status = note_write(weight, address, stream);
    os_unlock(&weight->set->transfer->lock);
    return status;
}

static void abandon(transfer *engine, uint64_t thread, bool lasting_too, const aimdo_weights *set) {
    driver_scope scope = transfer_enter(engine);
    for (uint64_t i = engine->lease_count; i--;) {
        lease_record *record = &engine->leases[i];
        if (record->weight->set == set ||
            (record->thread == thread && (lasting_too || !record->lasting)))
            lease_end(engine, record, record->stream);
    }
    transfer_leave(engine, scope);
}

void aimdo_transfer_abandon_operation(aimdo_device *device) {
    abandon(device->transfer, aimdo_thread_number(), false, NULL);
}

void aimdo_transfer_abandon_thread(aimdo_device *device, uint64_t thread) {
    abandon(device->transfer, thread, true, NULL);
}

void lease_abandon_set(aimdo_weights *set) { abandon(set->transfer, 0, true, set); }

void lease_abandon_ring(transfer *engine, const ring *ring) {
    for (uint64_t i = engine->lease_count; i--;) {
        lease_record *record = &engine->leases[i];
        if (record->ring == ring && !lease_is_at_home(record->weight, record->address))
            lease_end(engine, record, record->stream);
    }
}
