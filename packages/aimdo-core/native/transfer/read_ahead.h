/* Pieces of files that are read from the disk before the device has room for them.
 *
 * The ring holds two or three weights, so the disk would rest whenever those come from RAM. A piece
 * is only a hint: an upload that finds none reads for itself, and either way checks its file
 * afterwards. Any thread may call these, and `lock` is taken after the uploader's. */
#ifndef AIMDO_READ_AHEAD_H
#define AIMDO_READ_AHEAD_H

#include "aimdo.h"
#include "host/file.h"

#define MAX_READERS 8
#define PIECES_PER_READER 8

typedef enum piece_state { PIECE_FREE, PIECE_WANTED, PIECE_BUSY, PIECE_READY } piece_state;

/* Whose it is, and for which of the forecast's uses. */
typedef struct piece_purpose {
    const aimdo_weight *weight;
    uint64_t use;
} piece_purpose;

typedef struct piece_ahead {
    piece_state state;
    file_run run;
    piece_purpose purpose;
    uint64_t serial;
    bool refused; /* see file_read_sectors() */
} piece_ahead;

typedef struct read_ahead {
    os_mutex lock;
    os_cond piece_done;
    char *memory;
    uint64_t piece_bytes, serial;
    unsigned piece_count, idle_readers;
    _Atomic uint64_t taken_bytes;
    piece_ahead pieces[MAX_READERS * PIECES_PER_READER];
} read_ahead;

/* These two need the transfer lock. False if RAM has no room. */
bool read_ahead_open(read_ahead *self, unsigned readers, uint64_t piece_bytes);
void read_ahead_close(read_ahead *self);

/* False if it is full of pieces for `use_now` and later. */
bool read_ahead_want(read_ahead *self, file_run run, piece_purpose purpose, uint64_t use_now);
/* The oldest that is wanted, which the caller must then read; or NULL. */
piece_ahead *read_ahead_claim(read_ahead *self);
void read_ahead_read(read_ahead *self, piece_ahead *piece);
/* In place of `file_read_sectors`. False if the caller must read it after all. */
bool read_ahead_take(read_ahead *self, file_run run, char *sectors, bool *refused);
/* Before its file may be closed. */
void read_ahead_forget(read_ahead *self, const aimdo_weight *weight);

#endif
