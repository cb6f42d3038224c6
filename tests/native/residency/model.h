/* What docs/api.md promises of VBARs, in whole pages, with no locks, driver or failures. */
#ifndef AIMDO_MODEL_H
#define AIMDO_MODEL_H

#include <stdbool.h>

enum { VBARS = 3, PAGES = 8, CAPACITY = 14 };

typedef struct model_vbar {
    int watermark;
    int pins[PAGES];
    unsigned births[PAGES]; /* when each page came, or 0 if it is absent */
} model_vbar;

typedef struct model {
    model_vbar vbars[VBARS];
    int order[VBARS]; /* the first gives way first */
    int limit, foreign;
    unsigned clock;
} model;

bool model_fault(model *self, int index, int first, int end);
void model_unpin(model *self, int index, int first, int end);
void model_set_watermark(model *self, int index, int pages);
void model_move_to(model *self, int index, int place);
bool model_allocate(model *self, int pages);
/* After a change of `limit`, or of `foreign`. */
void model_poll(model *self);

#endif
