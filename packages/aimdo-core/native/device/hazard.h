/* Lets one thread read resident weights with no call into the core, as with a hazard pointer.
 *
 * A ticket is the epoch in which a weight was found intact. The reader publishes the weight's
 * addresses, and then checks that the epoch is still its ticket's. Whoever would take memory or
 * bytes away first ends the epoch, and then looks at the addresses. So either the reader sees that
 * its ticket is void, or the other sees the reader, and treats those addresses as pinned.
 *
 * The reader is Python, which has no fence, so the other side makes the system run one for it. */
#ifndef AIMDO_HAZARD_H
#define AIMDO_HAZARD_H

#include <stdbool.h>

#include "aimdo.h"

/* 0 where the system has no such fence. These may be called under any lock. */
uint64_t hazard_issue_ticket(void);
/* Ends the epoch. From then on, the reader is on these addresses only if this returns true. */
bool hazard_revoke_over(uint64_t address, uint64_t size);
/* Only a hint. */
bool hazard_is_held(void);

#endif
