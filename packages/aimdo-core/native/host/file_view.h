/* Copies of a file's bytes that take no RAM until they are written to. */
#ifndef AIMDO_FILE_VIEW_H
#define AIMDO_FILE_VIEW_H

#include "host/file.h"

/* Moves each off the file: to `copy`, which has the same bytes, unless its handle is -1 or the view
 * has been written to. Needs the file's lock. False if any stays. */
bool file_move_views(aimdo_file *file, os_file copy, uint64_t deadline_ns);

#endif
