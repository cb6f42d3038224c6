/* Times how long compute streams wait for uploads, on the device's own clock: the host runs far
 * ahead and sees none of it. Callers have entered the driver and hold the transfer lock. */
#ifndef AIMDO_STALL_H
#define AIMDO_STALL_H

#include <stdbool.h>

#include "aimdo.h"

/* More waits than a driver lets the host run ahead by. */
#define STALL_PROBES 1024U

typedef struct stall_account {
    uint64_t stall_ns, stall_ns_at_last_pass;
    aimdo_pass last_pass;
} stall_account;

/* Of a wait, or of a whole pass. They share a queue, so each wait is read before its pass. */
typedef struct stall_probe {
    void *before, *after;
    stall_account *account;
    bool is_pass;
    aimdo_pass pass;
} stall_probe;

typedef struct stall_meter {
    uint64_t total_ns;
    uint64_t begun, read;
    stall_probe probes[STALL_PROBES];
} stall_meter;

/* NULL, which stall_end() accepts, if this wait cannot be timed. */
stall_probe *stall_begin(stall_meter *meter, void *stream);
void stall_end(stall_meter *meter, stall_probe *probe, void *stream, stall_account *account);
void stall_add(stall_meter *meter, stall_account *account, uint64_t ns);
/* Records a timed event, which it creates if need be. */
bool stall_mark(void **event, void *stream);
/* Exchanges the event `began` for a spare one, or for NULL. */
void stall_end_pass(stall_meter *meter, void **began, void *stream, stall_account *account,
                    aimdo_pass pass);
/* Adds up the waits that are over. Never blocks. */
void stall_collect(stall_meter *meter);
void stall_close_account(stall_meter *meter, const stall_account *account);

#endif
