#include "transfer/read_ahead.h"

#include <string.h>

#include "host/ram_budget.h"

#define EACH_PIECE(self)                                                                           \
    for (piece_ahead *piece = (self)->pieces; piece < (self)->pieces + (self)->piece_count; piece++)

bool read_ahead_open(read_ahead *self, unsigned readers, uint64_t piece_bytes) {
    if (self->memory) return true;
    unsigned piece_count = readers * PIECES_PER_READER;
    uint64_t bytes = piece_count * piece_bytes;
    char *memory = ram_room(RAM_NEEDED) >= (int64_t)bytes ? os_reserve(bytes) : NULL;
    if (!memory) return false;
    if (!os_commit(memory, bytes)) {
        os_unreserve(memory, bytes);
        return false;
    }
    os_prefer_huge_pages(memory, bytes); /* or a disk's requests are cut into smaller ones */
    ram_count(RAM_NEEDED, (int64_t)bytes);
    os_lock(&self->lock);
    self->memory = memory;
    self->piece_bytes = piece_bytes;
    self->piece_count = piece_count;
    self->idle_readers = readers;
    os_unlock(&self->lock);
    return true;
}

/* With no weight, all of them. */
static void free_pieces(read_ahead *self, const aimdo_weight *weight) {
    EACH_PIECE(self) {
        if (weight && piece->purpose.weight != weight) continue;
        while (piece->state == PIECE_BUSY) os_wait(&self->piece_done, &self->lock);
        piece->state = PIECE_FREE;
    }
}

void read_ahead_forget(read_ahead *self, const aimdo_weight *weight) {
    os_lock(&self->lock);
    free_pieces(self, weight);
    os_unlock(&self->lock);
}

void read_ahead_close(read_ahead *self) {
    if (!self->memory) return;
    uint64_t bytes = self->piece_count * self->piece_bytes;
    os_lock(&self->lock);
    free_pieces(self, NULL);
    self->piece_count = 0;
    os_unlock(&self->lock);
    os_unreserve(self->memory, bytes);
    self->memory = NULL;
    ram_count(RAM_NEEDED, -(int64_t)bytes);
}

static piece_ahead *find(read_ahead *self, file_run run) {
    EACH_PIECE(self) {
        if (piece->state != PIECE_FREE && piece->run.file == run.file &&
            piece->run.offset == run.offset && piece->run.size == run.size)
            return piece;
    }
    return NULL;
}

static piece_ahead *find_unneeded(read_ahead *self, uint64_t use_now) {
    EACH_PIECE(self) {
        bool is_past = piece->state != PIECE_BUSY && piece->purpose.use < use_now;
        if (piece->state == PIECE_FREE || is_past) return piece;
    }
    return NULL;
}

bool read_ahead_want(read_ahead *self, file_run run, piece_purpose purpose, uint64_t use_now) {
    os_lock(&self->lock);
    piece_ahead *piece = find(self, run);
    if (piece) {
        piece->purpose.use = purpose.use;
    } else {
        piece = find_unneeded(self, use_now);
        if (piece) *piece = (piece_ahead){PIECE_WANTED, run, purpose, .serial = ++self->serial};
    }
    os_unlock(&self->lock);
    return piece != NULL;
}

piece_ahead *read_ahead_claim(read_ahead *self) {
    piece_ahead *oldest = NULL;
    os_lock(&self->lock);
    EACH_PIECE(self) {
        bool is_due = piece->state == PIECE_WANTED && self->idle_readers;
        if (is_due && (!oldest || piece->serial < oldest->serial)) oldest = piece;
    }
    if (oldest) {
        oldest->state = PIECE_BUSY;
        self->idle_readers--;
    }
    os_unlock(&self->lock);
    return oldest;
}

static char *sectors_of(const read_ahead *self, const piece_ahead *piece) {
    return self->memory + ((uint64_t)(piece - self->pieces) * self->piece_bytes);
}

void read_ahead_read(read_ahead *self, piece_ahead *piece) {
    int status =
        file_read_sectors(piece->run, CACHE_NOTHING, sectors_of(self, piece), &piece->refused);
    os_lock(&self->lock);
    piece->state = status == AIMDO_OK ? PIECE_READY : PIECE_FREE;
    self->idle_readers++;
    os_wake_all(&self->piece_done);
    os_unlock(&self->lock);
}

bool read_ahead_take(read_ahead *self, file_run run, char *sectors, bool *refused) {
    os_lock(&self->lock);
    piece_ahead *piece = find(self, run);
    for (; piece && piece->state == PIECE_BUSY; piece = find(self, run))
        os_wait(&self->piece_done, &self->lock);
    bool is_ready = piece && piece->state == PIECE_READY;
    if (is_ready) {
        piece->state = PIECE_BUSY;
        os_unlock(&self->lock);
        uint64_t lead = run.offset % OS_DIRECT_ALIGNMENT;
        memcpy(sectors + lead, sectors_of(self, piece) + lead, run.size);
        *refused = piece->refused;
        self->taken_bytes += run.size;
        os_lock(&self->lock);
        os_wake_all(&self->piece_done);
    }
    if (piece) piece->state = PIECE_FREE;
    os_unlock(&self->lock);
    return is_ready;
}
