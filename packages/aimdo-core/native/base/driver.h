/* The table that a plugin fills in. Every vendor quirk lives behind it.
 *
 * Calls return 0 or the vendor's own code; those named below mean the same to every vendor.
 * A failed call leaves no error behind for torch to find (HIP's are sticky). The core makes every
 * call but `open`, `locate`, `describe`, `install_hooks` and `shut_down` between `enter` and
 * `leave`, from any thread. */
#ifndef AIMDO_DRIVER_H
#define AIMDO_DRIVER_H

#include <stdbool.h>
#include <stdint.h>

#include "base/os.h"

enum {
    DRIVER_OK = 0,
    DRIVER_OUT_OF_MEMORY = 2,
    DRIVER_NOT_READY = 600,
    DRIVER_ALREADY_LOCKED = 712,
    DRIVER_NOT_SUPPORTED = 801,
    DRIVER_CAPTURING = 900,
    DRIVER_UNKNOWN_ERROR = 999,
    DRIVER_NO_ADDRESSES = -100,
};

/* As a stream's handle, it means a different stream on each thread. */
#define DRIVER_PER_THREAD_STREAM 2U

typedef struct driver_device {
    int ordinal;
    void *context; /* the table's own */
    uint64_t total_bytes;
    uint64_t granularity_bytes; /* a power of two; the core raises it to 2 MiB */
    uint64_t settle_ns;         /* fresh mappings lose what is written for this long */
    uint64_t pool_chunk_bytes;  /* of a stream-ordered pool that must never fail; else 0 */
    bool virtual_memory;        /* as it claims; the core tries it */
    bool integrated;            /* its memory is, or is carved out of, system RAM */
    bool compute_only;          /* the system's video memory manager has no say in it */
    bool skips_small_carve_out; /* unless that is all its memory, it uses only system RAM */
    bool locks_read_only;       /* it has `lock_read_only` */
    bool shares_addresses;      /* reservations take from the few that allocations need */
    unsigned defect; /* 0, or the notice that says why virtual memory is not even tried */
    os_adapter_id id;
    /* For people. */
    char name[256], architecture[64];
    const char *free_source; /* what `free_bytes` asks */
    void *runtime;           /* the library that the table bound to */
    int runtime_version;
} driver_device;

/* What `enter` changed on this thread. Scopes nest. */
typedef struct driver_scope {
    int saved[2];
} driver_scope;

typedef enum driver_event_kind {
    EVENT_ORDERS_STREAMS,
    EVENT_BLOCKS_THREAD, /* waited for on the host, without spinning */
    EVENT_TIMED,
} driver_event_kind;

typedef struct driver_table {
    /* Binds to the runtime that the process has loaded, and fills in all but the ordinal. */
    int (*open)(driver_device *device);
    /* Optional, for a vendor whose UUIDs do not tell GPUs apart. Fills in `pci_bus_id`. It comes
     * before `open`, and takes no device memory. */
    int (*locate)(int ordinal, os_adapter_id *id);
    const char *(*describe)(int code);
    /* Routes the process's allocations through pressure.h. Returns the pointers rebound. */
    int (*install_hooks)(void);
    /* Optional. Gives back what the table keeps for reuse. Other calls may still follow. */
    void (*shut_down)(void);

    /* Makes the device current, and exempts the thread from others' graph captures. */
    void (*enter)(const driver_device *device, driver_scope *scope);
    void (*leave)(const driver_device *device, const driver_scope *scope);
    /* The vendor's own figure. The core applies the system's budget and RAM. */
    int (*free_bytes)(const driver_device *device, uint64_t *bytes);
    int (*synchronize)(void);

    /* The core assumes no alignment of a reservation, and keeps to one page size inside it. It
     * maps and unmaps a page at a time, and never unmaps what is in use or not mapped. It
     * does unmap a page that it could not enable. */
    int (*reserve)(uint64_t size, uint64_t *address);
    int (*unreserve)(uint64_t address, uint64_t size);
    int (*create_page)(const driver_device *device, uint64_t size, uint64_t *handle);
    int (*release_page)(uint64_t handle);
    int (*map_page)(uint64_t address, uint64_t size, uint64_t handle);
    int (*unmap_page)(uint64_t address, uint64_t size);
    int (*enable_page)(const driver_device *device, uint64_t address, uint64_t size);
    /* Optional. Whether `map_page` would now wait for work on the default stream. It is never asked
     * during a capture. */
    bool (*maps_would_wait)(void);

    /* In place of all those, where they do not work. Hooks do not see them. */
    int (*allocate)(uint64_t size, uint64_t *address);
    int (*free)(uint64_t address);

    /* Must fail if any of the bytes is locked already. These four may answer
     * DRIVER_CAPTURING, which means "not now". */
    int (*lock_host)(void *address, uint64_t size);
    int (*unlock_host)(void *address);
    int (*allocate_locked)(uint64_t size, void **address);
    int (*free_locked)(void *address);
    bool locks_break_captures;    /* so they give that answer during any */
    bool prefers_allocate_locked; /* to `lock_host`, where the caller has the choice */
    /* Optional. In place of both, for memory that kernels write to, with atomics too. */
    int (*allocate_for_tensors)(uint64_t size, void **address);
    /* Where kernels find locked memory: not at the host's own address on every system. */
    int (*locate_locked)(void *address, uint64_t *on_device);
    /* Optional. As `lock_host`, for a shared mapping of a file that cannot be written. */
    int (*lock_read_only)(void *address, uint64_t size);

    /* A stream that does not synchronise with the default one. */
    int (*create_stream)(void **stream);
    int (*wait_for_stream)(void *stream);
    bool (*is_capturing)(void *stream);
    /* The source lies within one locked span, or in none: then it has been read on return. */
    int (*upload)(uint64_t destination, const void *source, uint64_t size, void *stream);
    /* Whether even a small upload from unlocked memory makes the caller wait for the stream. */
    bool unlocked_uploads_block;
    /* Complete once the stream has been waited for. */
    int (*download)(void *destination, uint64_t source, uint64_t size, void *stream);

    int (*create_event)(driver_event_kind kind, void **event);
    int (*destroy_event)(void *event);
    int (*record_event)(void *event, void *stream);
    int (*query_event)(void *event);
    int (*wait_for_event)(void *event);
    int (*order_after_event)(void *stream, void *event);
    int (*elapsed_ms)(float *ms, void *start, void *end);
} driver_table;

/* Each plugin defines it. */
extern const driver_table driver;

#endif
