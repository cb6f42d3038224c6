#include "base/spans.h"

#include <stdlib.h>
#include <string.h>

static size_t first_ending_after(const spans *self, uint64_t address) {
    size_t low = 0;
    for (size_t high = self->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (self->sorted[middle].address + self->sorted[middle].size > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

span *spans_find(const spans *self, uint64_t address, uint64_t size) {
    size_t index = first_ending_after(self, address);
    bool overlaps = index < self->count && self->sorted[index].address < address + size;
    return overlaps ? &self->sorted[index] : NULL;
}

span *spans_add(spans *self, uint64_t address, uint64_t size) {
    if (self->count == self->capacity) {
        span *larger = realloc(self->sorted, 2 * (self->count + 1) * sizeof *larger);
        if (!larger) return NULL;
        self->sorted = larger;
        self->capacity = 2 * (self->count + 1);
    }
    size_t index = first_ending_after(self, address);
    span *added = &self->sorted[index];
    memmove(added + 1, added, (self->count++ - index) * sizeof *added);
    *added = (span){.address = address, .size = size};
    return added;
}

uint64_t spans_remove(spans *self, uint64_t address) {
    span *found = spans_find(self, address, 1);
    if (!found || found->address != address) return 0;
    uint64_t size = found->size;
    memmove(found, found + 1, (--self->count - (size_t)(found - self->sorted)) * sizeof *found);
    return size;
}
