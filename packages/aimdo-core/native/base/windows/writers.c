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

bool os_file_is_local(os_file file) {
    (void)file;
    return false;
}

void os_file_refresh(os_file file) { (void)file; }

void os_file_await_tick(const os_file_state *state) { (void)state; }

bool os_file_redirect(os_file file, os_file other) {
    (void)file, (void)other;
    return false;
}

bool os_detach_view(os_view view, const char *path, uint64_t deadline_ns, os_file *copy) {
    (void)view, (void)path, (void)deadline_ns;
    copy->handle = -1;
    return false;
}

bool os_remap_view(os_view view, os_file file, uint64_t offset) {
    (void)view, (void)file, (void)offset;
    return false;
}

os_watch *os_watch_start(const char *path, const os_file_state *which, os_before_write callback,
                         void *argument) {
    (void)path, (void)which, (void)callback, (void)argument;
    return NULL;
}

bool os_watch_holds(os_watch *watch) {
    (void)watch;
    return false;
}

void os_watch_release(os_watch *watch) { (void)watch; }

void os_watch_end(os_watch *watch) { (void)watch; }
