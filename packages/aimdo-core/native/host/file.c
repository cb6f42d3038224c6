#include "host/file.h"

#include <inttypes.h>
#include <stdlib.h>

int aimdo_file_open(const char *path, aimdo_file **opened) {
    aimdo_file *file = calloc(1, sizeof *file);
    if (!file) return fail(AIMDO_EXHAUSTED, "no host memory to open a file");
    int error = os_file_open(path, &file->system);
    if (!error) {
        error = os_file_describe(file->system, &file->opened);
        if (error) os_file_close(file->system);
    }
    if (error) {
        free(file);
        return fail(AIMDO_FILE_FAILED, "it does not open (system error %d)", error);
    }
    *opened = file;
    return AIMDO_OK;
}

uint64_t aimdo_file_size(const aimdo_file *file) { return file->opened.size; }

int64_t aimdo_file_handle(const aimdo_file *file) { return file->system.handle; }

int file_check_unchanged(const aimdo_file *file) {
    os_file_state now;
    int error = os_file_describe(file->system, &now);
    if (error) return fail(AIMDO_FILE_FAILED, "it is out of reach (system error %d)", error);
    if (now.size < file->opened.size)
        return fail(AIMDO_FILE_FAILED, "it has shrunk from %" PRIu64 " to %" PRIu64 " bytes",
                    file->opened.size, now.size);
    if (now.size != file->opened.size || now.written_at != file->opened.written_at)
        return fail(AIMDO_FILE_FAILED, "it has been written to since it was opened");
    return AIMDO_OK;
}

int file_read(const aimdo_file *file, uint64_t offset, uint64_t size, void *destination) {
    int failures = 0;
    for (uint64_t done = 0; done < size;) {
        uint64_t count = size - done;
        int error = os_file_read(file->system, offset + done, (char *)destination + done, &count);
        if (error && ++failures < DRIVER_TRIES) continue; /* network mounts fail now and then */
        if (error) return fail(AIMDO_FILE_FAILED, "reading failed (system error %d)", error);
        if (!count) return fail(AIMDO_FILE_FAILED, "it ends before byte %" PRIu64, offset + done);
        done += count;
    }
    return AIMDO_OK;
}

int aimdo_file_read(const aimdo_file *file, const uint64_t *offsets, uint64_t count, uint64_t size,
                    void *destination) {
    int status = AIMDO_OK;
    for (uint64_t i = 0; i < count && status == AIMDO_OK; i++)
        status = file_read(file, offsets[i], size, (char *)destination + (i * size));
    int unchanged = file_check_unchanged(file);
    return unchanged == AIMDO_OK ? status : unchanged;
}

void *aimdo_file_view(aimdo_file *file) {
    os_lock(&file->lock);
    if (!file->view) file->view = os_map_copy_on_write(file->system, file->opened.size);
    void *view = file->view;
    os_unlock(&file->lock);
    return view;
}

void *aimdo_file_read_only_view(aimdo_file *file) {
    os_lock(&file->lock);
    if (!file->read_only_view)
        file->read_only_view = os_map_shared(file->system, 0, file->opened.size);
    void *view = file->read_only_view;
    os_unlock(&file->lock);
    return view;
}

int aimdo_file_page_out_view(aimdo_file *file) {
    void *view = aimdo_file_read_only_view(file);
    return view && os_page_out_mapping(view, file->opened.size);
}

void aimdo_file_close(aimdo_file *file) {
    if (file->read_only_view) os_unmap(file->read_only_view, file->opened.size);
    if (file->view) os_unmap(file->view, file->opened.size);
    os_file_close(file->system);
    free(file);
}
