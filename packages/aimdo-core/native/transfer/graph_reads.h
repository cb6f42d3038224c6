/* Keeps the list of what a graph reads, and outdates it. All of this needs the transfer lock. */
#ifndef AIMDO_GRAPH_READS_H
#define AIMDO_GRAPH_READS_H

#include "transfer/transfer.h"

#define WHY_MOVED "its weights have moved"
#define WHY_UNLOCKED "the page-locked memory that it streams from has been given up"

/* Its entry for that weight and place, which is made if need be. NULL if it is outdated, or without
 * host memory. */
graph_read *graph_add_read(aimdo_graph *graph, aimdo_weight *weight, graph_place place);
void graph_unpin(aimdo_graph *graph);
/* It is not pinned. */
void graph_return_ring(aimdo_graph *graph);
/* It has been launched, or never will be, so the budget keeps no room for its allocations. */
void graph_drop_owed(aimdo_graph *graph);
/* Ends the leases in its slots, which must not outlast the ring's addresses. */
void recorder_let_go_of_ring(transfer *engine);
/* The first reason stands. Launches that are queued may still be reading. */
void graph_outdate(aimdo_graph *graph, const char *why);
/* Outdates those that read the weight at any of these places, unless one is being launched. */
int graphs_lose(aimdo_weight *weight, unsigned places, const char *why);

#endif
