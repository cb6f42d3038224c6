/* Changes a set's weights while other threads lease them. */
#ifndef AIMDO_EDITOR_H
#define AIMDO_EDITOR_H

#include "../check.h"

/* The start of the VBAR is the editor's, for weights of its own that come and go. */
#define EDITORS_BYTES (2 * PAGE_BYTES)

typedef struct editor {
    aimdo_weights *set;
    const aimdo_weight_spec *specs; /* of the others' weights, whose bytes stay the same */
    unsigned count;
    unsigned seed;
    const atomic_int *readers_left;
} editor;

/* Takes an editor, and returns once no reader is left. */
void edit_weights(void *argument);

#endif
