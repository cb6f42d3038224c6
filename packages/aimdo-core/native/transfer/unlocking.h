/* Gives page-locked memory back. All of this needs the transfer lock, and may fence. */
#ifndef AIMDO_UNLOCKING_H
#define AIMDO_UNLOCKING_H

#include "transfer/transfer.h"

int unlock_weight(aimdo_weight *weight);
/* About that much of our own RAM, but nothing that a graph reads, and nothing during a capture. */
int unlock_for_ram(transfer *engine, int64_t bytes);
/* Down to the user's limit, even if that outdates graphs. */
int unlock_to_setting(transfer *engine);
/* Down to the driver's limit, but for what graphs read. Does nothing during a capture. */
int unlock_excess(transfer *engine);
/* Between passes: the same, and whatever the set's weights no longer need. */
int unlock_unneeded(aimdo_weights *set);
/* The copies that were made for a graph, and that neither graphs nor uploads read. */
int unlock_unread_copies(transfer *engine);

#endif
