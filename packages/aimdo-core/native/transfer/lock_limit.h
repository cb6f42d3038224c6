/* How much may be page-locked: the least of the user's limit, the RAM, and what the driver allows
 * beside a share for torch. All of this needs the transfer lock. */
#ifndef AIMDO_LOCK_LIMIT_H
#define AIMDO_LOCK_LIMIT_H

#include "transfer/transfer.h"

/* What is left to torch and to other programs, of all that the driver would lock. */
uint64_t lock_limit_share_of(uint64_t total_bytes);
/* What is locked now, staging included. */
uint64_t lock_limit_held_bytes(const transfer *engine);
/* For staging and for spilled tensors, which are worth more than any weight's lock. */
uint64_t lock_limit_set_aside_bytes(const transfer *engine);
/* What RAM has room for. It alone needs no lock. */
int64_t lock_limit_spillable_bytes(const transfer *engine);
/* For that, as the driver and the system have it. UINT64_MAX if they have shown none. */
uint64_t lock_limit_of_driver(transfer *engine);
/* The RAM is then counted as taken. */
bool lock_limit_has_room(transfer *engine, uint64_t bytes);
/* The driver has no more to lock. It is not asked again, since a refusal may harm later requests.
 */
void lock_limit_note_refusal(transfer *engine);
void lock_limit_forget_refusal(transfer *engine);

#endif
