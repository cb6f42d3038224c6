/* Page-locks a run of a file where it lies in the system's cache, through a mapping of its own. */
#ifndef AIMDO_LOCKED_FILE_H
#define AIMDO_LOCKED_FILE_H

#include "transfer/transfer.h"

/* Of that mapping, or 0 if this GPU locks no files. */
uint64_t locked_file_bytes(const transfer *engine, file_run run);
/* Counts nothing, needs no lock, and returns the driver's code. With `exactly`, the system reads no
 * other part of the file. */
int locked_file_create(file_run run, bool exactly, void **mapping);

#endif
