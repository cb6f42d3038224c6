/* Windows lets nobody write to a file that we have open, and its handles are not scarce. So nothing
 * needs to be watched, or held by a mapping. */
#include "base/os.h"

bool os_keeps_writers_out(void) { return true; }

bool os_mapped_path(const void *address, size_t size, char path[OS_PATH_BYTES]) {
    (void)address, (void)size;
    path[0] = 0;
    return false;
}

void *os_map_again(void *address, size_t size) {
    (void)address, (void)size;
    return NULL;
}

void *os_map_closed(os_file file, size_t size) {
    (void)file, (void)size;
    return NULL;
}

bool os_detach_views(const os_views *views, const char *path, uint64_t deadline_ns) {
    (void)views, (void)path, (void)deadline_ns;
    return false;
}

void os_blank_views(const os_views *views) { (void)views; }

os_watch *os_watch_start(const char *path, const os_file_state *which, os_before_write callback,
                         void *argument) {
    (void)path, (void)which, (void)callback, (void)argument;
    return NULL;
}

void os_watch_end(os_watch *watch) { (void)watch; }
