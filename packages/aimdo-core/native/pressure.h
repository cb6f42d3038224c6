/* What a plugin's hooks call. They run under torch's allocator lock, on any thread, so nothing
 * here touches Python or the transfer lock. Devices that aimdo has not opened are left alone. */
#ifndef AIMDO_PRESSURE_H
#define AIMDO_PRESSURE_H

#include <stdbool.h>
#include <stdint.h>

typedef struct allocation {
    int ordinal;
    uint64_t size;
    uint64_t growth_bytes; /* what it takes from the device: less than `size` if a pool helps */
    bool measure;          /* false only if neither it nor its pool has taken any since */
    int (*attempt)(void *arguments);
    void *arguments;
} allocation;

/* Makes room, then attempts the allocation, again and again while it is out of memory and there
 * is something to evict. Returns the last attempt's code. */
int pressure_allocate(const allocation *request);

/* A fence would end a graph capture, so nothing is evicted between these. */
void pressure_capture_begins(void);
void pressure_capture_ends(void);

#endif
