#include "model.h"

static int lesser(int a, int b) { return a < b ? a : b; }

static int count_resident(const model_vbar *vbar, int first, int end) {
    int count = 0;
    for (int i = first; i < end; i++) count += vbar->births[i] != 0;
    return count;
}

static int held(const model *self) {
    int count = 0;
    for (int v = 0; v < VBARS; v++) count += count_resident(&self->vbars[v], 0, PAGES);
    return count;
}

static int spare(const model *self, int coming) {
    return lesser(self->limit, CAPACITY - self->foreign - coming) - held(self);
}

void model_set_watermark(model *self, int index, int pages) {
    model_vbar *vbar = &self->vbars[index];
    vbar->watermark = pages;
    for (int i = pages; i < PAGES; i++) {
        if (!vbar->pins[i]) vbar->births[i] = 0;
    }
}

/* Goes no further than page `kept` of the VBAR `last`. */
static void evict(model *self, int pages, int last, int kept) {
    int goal = held(self) - pages;
    for (int place = 0; place < VBARS; place++) {
        int index = self->order[place];
        const model_vbar *vbar = &self->vbars[index];
        bool holds_any = count_resident(vbar, 0, PAGES) > 0;
        while (holds_any && held(self) > goal && vbar->watermark > (index == last ? kept : 0))
            model_set_watermark(self, index, vbar->watermark - 1);
        if (index == last) return;
    }
}

void model_unpin(model *self, int index, int first, int end) {
    for (int i = first; i < end; i++) self->vbars[index].pins[i]--;
    model_set_watermark(self, index, self->vbars[index].watermark);
}

bool model_fault(model *self, int index, int first, int end) {
    model_vbar *vbar = &self->vbars[index];
    int absent = end - first - count_resident(vbar, first, end);
    if (end > vbar->watermark || (absent && end - first > self->limit)) return false;
    for (int i = first; i < end; i++) vbar->pins[i]++;
    if (absent) evict(self, absent - spare(self, 0), index, end);
    if (absent && absent > spare(self, 0)) {
        vbar->watermark = end - 1;
        model_unpin(self, index, first, end);
        return false;
    }
    for (int i = first; i < end; i++) {
        if (!vbar->births[i]) vbar->births[i] = ++self->clock;
    }
    return true;
}

void model_move_to(model *self, int index, int place) {
    int others[VBARS] = {0}, count = 0;
    for (int i = 0; i < VBARS; i++) {
        if (self->order[i] != index) others[count++] = self->order[i];
    }
    for (int i = 0, next = 0; i < VBARS; i++) self->order[i] = i == place ? index : others[next++];
}

void model_poll(model *self) { evict(self, -spare(self, 0), -1, 0); }

bool model_allocate(model *self, int pages) {
    evict(self, -spare(self, pages), -1, 0);
    if (pages > CAPACITY - self->foreign - held(self)) return false;
    self->foreign += pages;
    return true;
}
