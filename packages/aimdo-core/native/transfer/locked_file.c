#include "transfer/locked_file.h"

#include "host/ram_budget.h"
#include "transfer/lock_limit.h"

static uint64_t lead_of(file_run run) { return run.offset % OS_MAPPING_ALIGNMENT; }

static uint64_t mapped_bytes(file_run run) {
    return round_up(lead_of(run) + run.size, os_page_bytes());
}

uint64_t locked_file_bytes(const transfer *engine, file_run run) {
    /* No one mapping holds a joined file. */
    return engine->device->hardware.locks_read_only && !run.file->runs ? mapped_bytes(run) : 0;
}

int locked_file_create(file_run run, bool exactly, void **mapping) {
    uint64_t size = mapped_bytes(run);
    *mapping = file_map(run.file, run.offset - lead_of(run), lead_of(run) + run.size);
    if (!*mapping) return DRIVER_OUT_OF_MEMORY;
    uint64_t disk_bytes = os_thread_disk_bytes();
    if (exactly) os_read_mapping_exactly(*mapping, size);
    int code = driver.lock_read_only(*mapping, size);
    file_count_disk_reads(disk_bytes);
    if (code != DRIVER_OK) os_unmap(*mapping, size);
    return code;
}

/* ---- Callers' runs, which kernels read ---- */

static void count_locked(transfer *engine, int64_t bytes) {
    engine->locked_bytes += (uint64_t)bytes;
    ram_count(RAM_FILE_PAGES, bytes);
}

void aimdo_locked_run_create(aimdo_device *device, aimdo_file *file, uint64_t offset, uint64_t size,
                             aimdo_locked_run *locked) {
    transfer *engine = device->transfer;
    file_run run = {file, offset, size};
    uint64_t bytes = locked_file_bytes(engine, run);
    driver_scope scope = transfer_enter(engine);
    if (bytes && lock_limit_has_room(engine, RAM_FILE_PAGES, bytes)) {
        count_locked(engine, (int64_t)bytes);
        os_unlock(&engine->lock); /* it may wait for a disk, and every lease needs the lock */
        void *mapping = NULL;
        int code = locked_file_create(run, false, &mapping);
        uint64_t on_device = 0;
        if (code == DRIVER_OK) {
            *locked = (aimdo_locked_run){mapping, bytes, (char *)mapping + lead_of(run), 0};
            RETRY(code, driver.locate_locked(locked->address, &on_device));
        }
        if (code == DRIVER_OK) locked->on_device = on_device;
        os_lock(&engine->lock);
        if (!locked->mapping) count_locked(engine, -(int64_t)bytes);
    }
    transfer_leave(engine, scope);
}

static int free_run(transfer *engine, aimdo_locked_run *locked) {
    int code;
    RETRY(code, driver.unlock_host(locked->mapping));
    if (code != DRIVER_OK) return check_driver(code, "unlock a file's pages");
    os_unmap(locked->mapping, locked->locked_bytes);
    count_locked(engine, -(int64_t)locked->locked_bytes);
    *locked = (aimdo_locked_run){0};
    return AIMDO_OK;
}

int aimdo_locked_runs_free(aimdo_device *device, aimdo_locked_run *runs, uint64_t count) {
    driver_scope scope = transfer_enter(device->transfer);
    int status = transfer_fence(device->transfer);
    for (uint64_t i = 0; i < count && status == AIMDO_OK; i++)
        if (runs[i].mapping) status = free_run(device->transfer, &runs[i]);
    transfer_leave(device->transfer, scope);
    return status;
}
