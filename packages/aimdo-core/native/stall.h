/* Times how long compute streams wait for uploads, on the device's own clock: the host runs far
 * ahead and sees none of it. Callers have entered the driver and hold the transfer lock. */
#ifndef AIMDO_STALL_H
#define AIMDO_STALL_H

#include <stdint.h>

/* More waits than a driver lets the host run ahead by. */
#define STALL_PROBES 1024U

typedef struct stall_probe {
    void *before, *after;
    uint64_t *account_ns;
} stall_probe;

typedef struct stall_meter {
    uint64_t total_ns;
    uint64_t begun, read;
    stall_probe probes[STALL_PROBES];
} stall_meter;

/* NULL, which stall_end() accepts, if this wait cannot be timed. */
stall_probe *stall_begin(stall_meter *meter, void *stream);
void stall_end(stall_meter *meter, stall_probe *probe, void *stream, uint64_t *account_ns);
/* Adds up the waits that are over. Never blocks. */
void stall_collect(stall_meter *meter);
void stall_close_account(stall_meter *meter, const uint64_t *account_ns);

#endif
