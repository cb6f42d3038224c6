/* How much may be page-locked: the least of the user's limit, the budget for RAM, and what the
 * driver allows beside a share for torch. All of this needs the transfer lock. */
#ifndef AIMDO_LOCK_LIMIT_H
#define AIMDO_LOCK_LIMIT_H

#include "host/ram_budget.h"
#include "transfer/transfer.h"

/* What is left to torch and to other programs, of all that the driver would lock. */
uint64_t lock_limit_share_of(uint64_t total_bytes);
/* What is locked now, staging included. */
uint64_t lock_limit_held_bytes(const transfer *engine);
/* For staging and for spilled tensors, which are worth more than any weight's lock. */
uint64_t lock_limit_set_aside_bytes(const transfer *engine);
/* For what is locked, as the driver and the system have it. UINT64_MAX if they have shown none. */
uint64_t lock_limit_of_driver(transfer *engine);
/* The system's RAM is then taken to be less by that, until it is next measured. */
bool lock_limit_has_room(transfer *engine, ram_kind kind, uint64_t bytes);
/* The driver has no more to lock. It is not asked again, since a refusal may harm later requests.
 */
void lock_limit_note_refusal(transfer *engine);
void lock_limit_forget_refusal(transfer *engine);

#endif
