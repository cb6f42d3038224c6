#include "host/file_view.h"

#include <stdlib.h>

#include "host/file_check.h"

typedef enum view_state { ON_FILE, ON_COPY, DETACHED, CORRUPTED } view_state;

struct aimdo_file_view {
    aimdo_file_view *next, **link;
    aimdo_file *file;
    os_view pages;
    uint64_t offset, lead; /* of the pages in the file, and of the bytes in the pages */
    view_state state;
};

static void *map(const aimdo_file *file, uint64_t offset, uint64_t size) {
    os_file system;
    if ((file_is_copied(file) && !file->handle_is_of_copy) || !file_acquire_handle(file, &system))
        return NULL;
    void *pages = os_map_copy_on_write(system, offset, size);
    file_release_handle(file, system);
    return pages;
}

aimdo_file_view *aimdo_file_view_create(aimdo_file *file, uint64_t offset, uint64_t size) {
    if (file->runs || offset + size > file->opened.size) return NULL;
    aimdo_file_view *view = malloc(sizeof *view);
    if (!view) return NULL;
    uint64_t lead = offset % OS_MAPPING_ALIGNMENT;
    os_lock(&file->lock);
    os_view pages = {map(file, offset - lead, lead + size), lead + size, true};
    if (pages.address) {
        view_state state = file_is_copied(file) ? ON_COPY : ON_FILE;
        *view =
            (aimdo_file_view){file->views, &file->views, file, pages, offset - lead, lead, state};
        if (view->next) view->next->link = &view->next;
        file->views = view;
    }
    os_unlock(&file->lock);
    if (pages.address) return view;
    free(view);
    return NULL;
}

void *aimdo_file_view_address(const aimdo_file_view *view) {
    return (char *)view->pages.address + view->lead;
}

static bool is_unwritten(const aimdo_file_view *view) {
    return view->state <= ON_COPY && !os_may_be_written(view->pages.address, view->pages.size);
}

int aimdo_file_view_is_unwritten(aimdo_file_view *view) {
    os_lock(&view->file->lock);
    bool unwritten = is_unwritten(view);
    os_unlock(&view->file->lock);
    return unwritten;
}

static bool detach(aimdo_file_view *view, uint64_t deadline_ns) {
    aimdo_file *file = view->file;
    os_file own;
    if (!file->path || !os_detach_view(view->pages, file->path, deadline_ns, &own)) return false;
    if (own.handle >= 0) os_file_close(own);
    file->reads++;
    view->state = file_check_unchanged(file) == AIMDO_OK ? DETACHED : CORRUPTED;
    return true;
}

bool file_move_views(aimdo_file *file, os_file copy, uint64_t deadline_ns) {
    bool moved = true;
    for (aimdo_file_view *view = file->views; view; view = view->next) {
        if (view->state != ON_FILE) continue;
        if (copy.handle >= 0 && is_unwritten(view) &&
            os_remap_view(view->pages, copy, view->offset))
            view->state = ON_COPY;
        else
            moved = detach(view, deadline_ns) && moved;
    }
    return moved;
}

int aimdo_file_view_detach(aimdo_file_view *view) {
    if (os_keeps_writers_out()) return AIMDO_OK;
    os_lock(&view->file->lock);
    if (view->state <= ON_COPY) detach(view, UINT64_MAX);
    view_state state = view->state;
    os_unlock(&view->file->lock);
    if (state == DETACHED) return AIMDO_OK;
    int status = file_check_unchanged(view->file);
    return status == AIMDO_OK ? fail(AIMDO_EXHAUSTED, "no room for a copy of its bytes") : status;
}

void aimdo_file_view_destroy(aimdo_file_view *view) {
    os_lock(&view->file->lock);
    *view->link = view->next;
    if (view->next) view->next->link = view->link;
    os_unlock(&view->file->lock);
    os_unmap(view->pages.address, view->pages.size);
    free(view);
}

int aimdo_may_be_written(const void *address, uint64_t size) {
    return os_may_be_written(address, size);
}
