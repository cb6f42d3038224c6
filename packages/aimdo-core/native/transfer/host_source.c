#include "transfer/host_source.h"

#include <string.h>

#include "base/thread_pool.h"

static int read_part(const host_source *source, uint64_t begin, uint64_t size, char *memory) {
    if (!source->file) {
        memcpy(memory + begin, source->address + begin, size);
        return AIMDO_OK;
    }
    uint64_t disk_bytes = os_thread_disk_bytes();
    int status = file_read(source->file, source->file_offset + begin, size, memory + begin);
    file_count_disk_reads(disk_bytes);
    if (source->cold) file_uncache(source->file, source->file_offset + begin, size);
    return status;
}

static bool read_piece(const thread_pool_job *job, uint64_t begin, uint64_t size) {
    return read_part(job->context, begin, size, job->memory) == AIMDO_OK;
}

int host_source_read(const host_source *source, void *destination) {
    thread_pool_job job = {read_piece, destination, source, .size = source->size};
    thread_pool_start(&job);
    /* A second try, on this thread, which is also the one that must know why it fails. */
    return thread_pool_finish(&job) ? AIMDO_OK : read_part(source, 0, source->size, destination);
}
