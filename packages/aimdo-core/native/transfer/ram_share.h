/* Which of the weights in files have a place in RAM, when it cannot hold them all.
 *
 * Passes are cyclic, so the system's cache would drop each weight just before its next use. A fixed
 * share is read through that cache, and the rest past it. All of this needs the transfer lock. */
#ifndef AIMDO_RAM_SHARE_H
#define AIMDO_RAM_SHARE_H

#include "transfer/transfer.h"

/* For a weight in a file that is about to be read. It may unlock others, and fence. */
bool ram_share_includes(aimdo_weight *weight);
/* It lets go of its source, whose bytes keep their place for the next weight to have them. */
void ram_share_leave(aimdo_weight *weight);

#endif
