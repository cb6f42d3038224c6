/* The process's one budget for RAM: the user's limit, and what the system has left above a margin.
 * Nothing here takes a lock, so hooks may call it. */
#ifndef AIMDO_RAM_BUDGET_H
#define AIMDO_RAM_BUDGET_H

#include "base/status.h"

typedef enum ram_kind {
    RAM_NEEDED,     /* staging and spilled tensors, which cannot be given back at will */
    RAM_COPY,       /* of bytes that are elsewhere too */
    RAM_FILE_PAGES, /* locked in the system's cache, which still counts them as available */
    RAM_PROGRAMS    /* the program's bytes, which we lock or move. They are not counted */
} ram_kind;

void ram_count(ram_kind kind, int64_t bytes);
/* These three may be less than nothing. The last two ask the system, which takes 0.1 ms. */
int64_t ram_room_under_limit(ram_kind kind);
int64_t ram_room_in_system(ram_kind kind);
int64_t ram_room(ram_kind kind);
/* What the system's cache can keep of our files, the pages that are locked there included. */
uint64_t ram_cache_bytes(void);
/* Waits for copies to be given back, as long as that goes on, until so much that is needed has
 * room. Returns whether it has. */
bool ram_await_room(uint64_t size);

#endif
