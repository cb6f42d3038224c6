/* Tells a write to a file from a new name, owner or date, which leave its bytes as they are. */
#include "host/file_check.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Linux stamps a file that is being renamed or deleted just before that shows. */
#define SECOND_LOOK_NS 20000000U

static bool writers_are_out(const aimdo_file *file) {
    return os_keeps_writers_out() || (file->watch && !file->remote && os_watch_holds(file->watch));
}

bool file_note_name(aimdo_file *file) {
    char name[OS_PATH_BYTES];
    if (!file->mapping || !os_mapped_path(file->mapping, file->opened.size, name)) return false;
    if (file->checked_name && !strcmp(name, file->checked_name)) return false;
    free(file->checked_name);
    file->checked_name = file_copy_path(name);
    return true;
}

static bool is_harmless(aimdo_file *file, const os_file_state *now) {
    const os_file_state *before = &file->checked;
    bool same_date = now->written_at == before->written_at;
    if (now->size != before->size) return false;
    if (same_date && now->changed_at == before->changed_at) return true;
    bool explained = file_note_name(file) || now->attributes != before->attributes;
    if (!(same_date && explained) && !writers_are_out(file)) return false;
    file->checked = *now;
    return true;
}

static int look(aimdo_file *file, os_file system) {
    os_file_state now;
    for (int turn = 0; turn < 2 && !(turn && file->overwritten); turn++) {
        if (turn) os_sleep_ns(SECOND_LOOK_NS);
        int error = os_file_describe(system, &now);
        if (error) return fail(AIMDO_FILE_FAILED, "it is out of reach (system error %d)", error);
        if (!file->overwritten && (file_is_copied(file) || is_harmless(file, &now)))
            return AIMDO_OK;
    }
    file->overwritten = true;
    if (now.size < file->opened.size)
        return fail(AIMDO_FILE_FAILED, "it has shrunk from %" PRIu64 " to %" PRIu64 " bytes",
                    file->opened.size, now.size);
    return fail(AIMDO_FILE_FAILED, "it has been written to since it was opened");
}

static int check_one(aimdo_file *file) {
    if (file_is_copied(file) && !file->overwritten) return AIMDO_OK;
    os_file system;
    if (!file_acquire_handle(file, &system)) {
        bool safe = !file->overwritten && (writers_are_out(file) || file_is_copied(file));
        return safe ? AIMDO_OK
                    : fail(AIMDO_FILE_FAILED, "it is gone, and may have been written to first");
    }
    /* Asking a server is slow, and pages that are locked already keep their bytes. */
    uint64_t reads = file->reads;
    if (file->remote && reads != file->reads_checked) {
        os_file_refresh(system);
        file->reads_checked = reads;
    }
    os_lock(&file->checking);
    int status = look(file, system);
    os_unlock(&file->checking);
    file_release_handle(file, system);
    return status;
}

int file_check_unchanged(aimdo_file *file) {
    if (!file->runs) return check_one(file);
    int status = AIMDO_OK;
    for (uint64_t i = 0; i < file->run_count && status == AIMDO_OK; i++)
        if (!i || file->runs[i].run.file != file->runs[i - 1].run.file)
            status = check_one(file->runs[i].run.file);
    return status;
}

int aimdo_file_read(aimdo_file *file, const uint64_t *offsets, uint64_t count, uint64_t size,
                    void *destination) {
    int status = AIMDO_OK;
    uint64_t disk_bytes = os_thread_disk_bytes();
    for (uint64_t i = 0; i < count && status == AIMDO_OK; i++)
        status = file_read(file, offsets[i], size, (char *)destination + (i * size));
    file_count_disk_reads(disk_bytes);
    int unchanged = file_check_unchanged(file);
    return unchanged == AIMDO_OK ? status : unchanged;
}
