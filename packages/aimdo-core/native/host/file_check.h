/* No result depends on a writer's being announced: whoever has read a file checks it afterwards. */
#ifndef AIMDO_FILE_CHECK_H
#define AIMDO_FILE_CHECK_H

#include "host/file.h"

/* Fails if what has been read so far may not be what the file held when it was opened. */
int file_check_unchanged(aimdo_file *file);
/* Returns whether its name is another than was last noted. Needs `checking`, or no other thread. */
bool file_note_name(aimdo_file *file);

#endif
