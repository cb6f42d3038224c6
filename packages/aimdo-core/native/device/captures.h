/* The streams on which the hooks have seen a graph capture begin. Only their ends count: a
 * conditional node's capture begins by another call, but ends by the same. */
#ifndef AIMDO_CAPTURES_H
#define AIMDO_CAPTURES_H

/* Returns what `begin` does, or DRIVER_OUT_OF_MEMORY if the stream cannot be remembered. */
int captures_begin(int (*begin)(void *stream, int mode), void *stream, int mode);
/* Call once that stream captures no longer. May be repeated. */
void captures_end(void *stream);

#endif
