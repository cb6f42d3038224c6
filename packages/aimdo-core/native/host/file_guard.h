/* Copies a file's bytes aside before anyone writes to it. The writer may hold the GIL or any of the
 * program's locks meanwhile, so this calls no Python, and of a device's locks takes only `resize`.
 */
#ifndef AIMDO_FILE_GUARD_H
#define AIMDO_FILE_GUARD_H

#include "host/file.h"

/* These go round the queuing of an upload from a `file_map`, so that a writer waits for it.
 * `of_copy` is what `file_is_copied` said before that was mapped. False if it must not be read. */
bool file_begin_queuing(aimdo_file *file, bool of_copy, aimdo_device *device, void *stream);
void file_end_queuing(aimdo_file *file);

#endif
