/* The interface that every plugin's library exports; backend/native.py declares the same.
 *
 * Every function is thread-safe, except that nothing may use an object during or after its
 * `destroy`. A negative result is an aimdo_status, and aimdo_last_error() then has the detail.
 * "Fences" means that the call may wait for all work queued on the device. */
#ifndef AIMDO_H
#define AIMDO_H

#include <stdbool.h>
#include <stdint.h>

#ifdef _WIN32
#define AIMDO_EXPORT __declspec(dllexport)
#else
#define AIMDO_EXPORT __attribute__((visibility("default")))
#endif

#define AIMDO_ABI_VERSION 13

typedef enum aimdo_status {
    AIMDO_OK = 0,
    AIMDO_MISUSE = -1,
    AIMDO_CLOSED = -2,
    AIMDO_EXHAUSTED = -3,
    AIMDO_DRIVER_FAILED = -4,
    AIMDO_CAPTURING = -5,
    AIMDO_UNAVAILABLE = -6,
    AIMDO_FILE_FAILED = -7,
    AIMDO_PAGEOUT_FAILED = -8,
    AIMDO_IN_USE = -9,
    AIMDO_OUTDATED = -10,
} aimdo_status;

/* Fallbacks that the core took, as bits. The caller words them. */
typedef enum aimdo_notice {
    AIMDO_NOTICE_MAPPING_FAILED = 1,
    AIMDO_NOTICE_RELEASE_FAILED = 2,
    AIMDO_NOTICE_LOCK_REFUSED = 4,
    AIMDO_NOTICE_NO_STAGING = 8,
    AIMDO_NOTICE_NO_SYSTEM_BUDGET = 16,
    AIMDO_NOTICE_LOCK_LIMIT = 32,
    AIMDO_NOTICE_PAGEOUT_STALLED = 64,
    AIMDO_NOTICE_NO_VIRTUAL_MEMORY = 128,
    AIMDO_NOTICE_LOCKED_COPY_FAILED = 256,
    AIMDO_NOTICE_RAM_SHORT = 512,
    AIMDO_NOTICE_FEW_ADDRESSES = 1024,
    AIMDO_NOTICE_UNMAPS_WRONGLY = 2048,
    AIMDO_NOTICE_UNMAP_CRASHES = 4096,
    AIMDO_NOTICE_FEW_OPEN_FILES = 8192,
    AIMDO_NOTICE_SEGMENTS_CANNOT_SPILL = 16384,
    AIMDO_NOTICE_SYSTEM_PAGES = 32768,
    AIMDO_NOTICE_STREAMS_FROM_DISK = 65536,
    AIMDO_NOTICE_NO_DIRECT_READS = 131072,
    AIMDO_NOTICE_WRITTEN_WEIGHTS_STAY = 262144,
} aimdo_notice;

/* Who wanted the memory that an eviction freed. */
typedef enum aimdo_cause {
    AIMDO_CAUSE_REQUEST,    /* the VBAR's owner lowered its watermark */
    AIMDO_CAUSE_ALLOCATION, /* one that the hooks saw */
    AIMDO_CAUSE_UNSEEN,     /* free memory fell */
    AIMDO_CAUSE_SETTING,
    AIMDO_CAUSE_FAULT,
    AIMDO_CAUSE_NEIGHBOUR,
    AIMDO_CAUSE_COUNT
} aimdo_cause;

typedef struct aimdo_device aimdo_device;
typedef struct aimdo_file aimdo_file;
typedef struct aimdo_file_view aimdo_file_view;
typedef struct aimdo_graph aimdo_graph;
typedef struct aimdo_host_buffer aimdo_host_buffer;
typedef struct aimdo_planner aimdo_planner;
typedef struct aimdo_vbar aimdo_vbar;
typedef struct aimdo_weights aimdo_weights;
typedef struct aimdo_weight aimdo_weight;

AIMDO_EXPORT int aimdo_abi_version(void);
/* Belongs to the calling thread, and holds until its next failure. */
AIMDO_EXPORT const char *aimdo_last_error(void);

/* ---- Devices ---- */

typedef struct aimdo_device_info {
    uint64_t total_bytes;
    uint64_t granularity_bytes;
    uint64_t ram_bytes;
    uint64_t held_bytes;
    uint64_t evicted_bytes;
    uint64_t hook_calls;
    uint64_t seen_bytes; /* others' live allocations, while there is a process limit */
    uint64_t free_bytes; /* when last measured */
    uint64_t evicted_bytes_by_cause[AIMDO_CAUSE_COUNT];
} aimdo_device_info;

typedef struct aimdo_device_traits {
    uint64_t integrated;
    uint64_t virtual_memory; /* without it, only VBARs that hold a set of weights get any pages */
    uint64_t is_paged;       /* allocations beyond its memory go to system RAM, and do not fail */
    uint64_t system_budget;  /* the system's budget for it is being followed */
    uint64_t settle_ns;
    uint64_t runtime_version; /* in the vendor's own encoding */
    char name[256];
    char architecture[64];
    char free_source[32];
    char runtime_path[1024];
} aimdo_device_traits;

/* These two come before the device is opened. */
AIMDO_EXPORT void aimdo_forgo_virtual_memory(void);
/* Shares the device fairly with this user's other processes that give the same name, and waits a
 * moment for them to leave room for a context. A hint. */
AIMDO_EXPORT void aimdo_neighbours_join(int ordinal, const char *name, uint64_t context_bytes);
/* One context per ordinal, which lives as long as the process: hooks may run at any time. */
AIMDO_EXPORT int aimdo_device_open(int ordinal, aimdo_device **opened);
AIMDO_EXPORT void aimdo_device_describe(aimdo_device *device, aimdo_device_info *info);
AIMDO_EXPORT void aimdo_device_identify(aimdo_device *device, aimdo_device_traits *traits);
/* How long to wait after mapping memory, before anything may write to it. */
AIMDO_EXPORT void aimdo_device_set_settle(aimdo_device *device, uint64_t settle_ns);
AIMDO_EXPORT uint32_t aimdo_device_take_notices(aimdo_device *device);
/* Evicts down to the new budget before it returns. Fences. */
AIMDO_EXPORT int aimdo_device_set_budget(aimdo_device *device, uint64_t limit_bytes,
                                         uint64_t headroom_bytes);
/* A further limit, on what we hold plus the live allocations that the hooks see from now on.
 * UINT64_MAX lifts it, and forgets them. Fences. */
AIMDO_EXPORT int aimdo_device_set_process_limit(aimdo_device *device, uint64_t limit_bytes);
/* Fences. */
AIMDO_EXPORT int aimdo_device_wait(aimdo_device *device);
/* Measures free memory, and evicts if it is short. Fences only then. */
AIMDO_EXPORT int aimdo_device_poll(aimdo_device *device);
/* How much more could be mapped now, without evicting. */
AIMDO_EXPORT uint64_t aimdo_device_spare_bytes(aimdo_device *device);
/* The driver's own figure for free memory, with no budget applied. */
AIMDO_EXPORT int64_t aimdo_device_free_bytes(aimdo_device *device);
/* Recounts pages and bytes, and fails if they disagree with the running totals. */
AIMDO_EXPORT int aimdo_device_audit(aimdo_device *device);
/* Call at exit, while the driver still works. Gives back what is kept only for reuse. */
AIMDO_EXPORT void aimdo_shut_down(void);

/* Returns how many pointers were rebound. Calling again picks up tables filled since. */
AIMDO_EXPORT int aimdo_hooks_install(void);
/* Until this is called, every fault polls the budget. */
AIMDO_EXPORT void aimdo_hooks_trust(aimdo_device *device);
/* Whether the hooks have seen a graph capture begin and not yet end. */
AIMDO_EXPORT int aimdo_capture_active(void);
AIMDO_EXPORT int aimdo_stream_is_capturing(aimdo_device *device, void *stream);
/* While set, the calling thread may evict during a capture, with no fence: it vouches that no
 * queued work uses unpinned pages. */
AIMDO_EXPORT void aimdo_waive_fences(int waived);
/* For torch's CUDAPluggableAllocator. NULL if there is no room, or the device is not open. */
AIMDO_EXPORT void *aimdo_pluggable_allocate(int64_t size, int ordinal, void *stream);
AIMDO_EXPORT void aimdo_pluggable_free(void *address, int64_t size, int ordinal, void *stream);

/* ---- Residency ---- */

typedef struct aimdo_vbar_info {
    uint64_t address;
    uint64_t watermark_bytes;
    uint64_t resident_bytes;
    uint64_t evicted_bytes;
    uint64_t lacking_bytes; /* refused since the last recovery, and still absent */
} aimdo_vbar_info;

typedef struct aimdo_range {
    aimdo_vbar *vbar;
    uint64_t offset;
    uint64_t size;
} aimdo_range;

/* Starts at the top rank with a full watermark, and costs no device memory. */
AIMDO_EXPORT int aimdo_vbar_create(aimdo_device *device, uint64_t size, uint64_t page_bytes,
                                   aimdo_vbar **created);
/* The same, for a set of weights. If addresses are short it takes none: then its `address` is 0,
 * and it is as on a device without virtual memory. */
AIMDO_EXPORT int aimdo_vbar_create_movable(aimdo_device *device, uint64_t size, uint64_t page_bytes,
                                           aimdo_vbar **created);
/* Returns the range's signature (> 0) with its pages pinned, or 0 for "no room". A signature
 * changes whenever a page of the range has lost its contents. Fences only to evict. */
AIMDO_EXPORT int64_t aimdo_vbar_fault(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Work that uses the range may still be queued. Fences only if the watermark has passed it. */
AIMDO_EXPORT int aimdo_vbar_unpin(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* The same, but it passes over pages that are not pinned. */
AIMDO_EXPORT int aimdo_vbar_unpin_if_pinned(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
/* Fast paths for the fault and the last unpin above, on a range that is resident and may stay so.
 * They never wait, so a caller may keep the GIL. For any other range they do nothing, and give 0.
 */
AIMDO_EXPORT int64_t aimdo_range_pin(const aimdo_range *span);
AIMDO_EXPORT int aimdo_range_unpin(const aimdo_range *span);
/* Backs and pins the range at anybody's expense, as an allocation would. */
AIMDO_EXPORT int aimdo_vbar_hold(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
AIMDO_EXPORT int aimdo_vbar_check_pinned(aimdo_vbar *vbar, uint64_t offset, uint64_t size);
AIMDO_EXPORT int aimdo_vbar_prioritize(aimdo_vbar *vbar);
AIMDO_EXPORT int aimdo_vbar_deprioritize(aimdo_vbar *vbar);
/* Rounds up to pages. Lowering it evicts, and fences. */
AIMDO_EXPORT int aimdo_vbar_set_watermark(aimdo_vbar *vbar, uint64_t watermark_bytes);
/* Rounds up to pages. Nothing but aimdo_vbar_set_watermark() takes the watermark under it. */
AIMDO_EXPORT int aimdo_vbar_set_floor(aimdo_vbar *vbar, uint64_t floor_bytes);
/* Promises that its pins last only while their thread queues work, and allocates nothing. So pinned
 * pages count towards an eviction, and an allocation that needs them waits for them. */
AIMDO_EXPORT int aimdo_vbar_make_brief(aimdo_vbar *vbar);
/* Lowers the watermark until that much is evicted, or is due for a pageout. Fences. */
AIMDO_EXPORT int aimdo_vbar_shed(aimdo_vbar *vbar, uint64_t bytes);
/* A byte for each page: 1 if it is resident, plus 2 if it is pinned. */
AIMDO_EXPORT void aimdo_vbar_list_pages(aimdo_vbar *vbar, uint8_t *flags);
/* Call once a pass. Raises the watermark over refused pages, as far as the memory that stayed
 * spare since the last call will reach, plus `bonus_bytes` that the caller can free. */
AIMDO_EXPORT int aimdo_vbar_recover(aimdo_vbar *vbar, uint64_t bonus_bytes);
/* The memory that has stayed spare for as long as aimdo_vbar_recover() looks back. */
AIMDO_EXPORT uint64_t aimdo_vbar_lasting_spare_bytes(aimdo_vbar *vbar);
AIMDO_EXPORT void aimdo_vbar_describe(aimdo_vbar *vbar, aimdo_vbar_info *info);
/* Frees pages, pinned ones too, and addresses. Later calls get AIMDO_CLOSED. Fences. */
AIMDO_EXPORT int aimdo_vbar_close(aimdo_vbar *vbar);
/* Closes first; if that fails, the VBAR lives on. */
AIMDO_EXPORT int aimdo_vbar_destroy(aimdo_vbar *vbar);

/* ---- Pageouts ----
 *
 * A writable VBAR's page may be the only copy of its contents. When the watermark passes it, it is
 * only due: it goes once its owner has saved it. The core never calls out, so no lock is held then.
 * Until that is done, a fault that wants its room gets "no room", but keeps its watermark. */

AIMDO_EXPORT int aimdo_vbar_make_writable(aimdo_vbar *vbar);
/* Sets a byte for each page that is due, and returns how many. They stay readable. During a
 * graph capture it lifts the watermark over them instead. Fences. */
AIMDO_EXPORT int64_t aimdo_pageout_begin(aimdo_vbar *vbar, uint8_t *due);
/* On the same thread. Evicts those that are `saved`, and lifts the watermark over the rest. */
AIMDO_EXPORT int aimdo_pageout_end(aimdo_vbar *vbar, const uint8_t *saved);
/* For a thread that makes pageouts for the hooks. Ends its last round, and waits until one
 * is wanted. Returns 0 once it has been dismissed. */
AIMDO_EXPORT int aimdo_pageout_serve(aimdo_device *device);
/* How long an allocation waits for a round. 0 dismisses the thread. */
AIMDO_EXPORT void aimdo_pageout_set_patience(aimdo_device *device, uint64_t patience_ns);

/* ---- The planner: fixed addresses for the stream-ordered allocations of a loop ----
 *
 * While a thread is inside a planner's scopes, the planner serves that thread's allocations on its
 * stream. What it cannot serve goes to the driver. */

typedef struct aimdo_planner_info {
    uint64_t peak_bytes;
    uint64_t spanned_bytes;
    uint64_t held_bytes;
    uint64_t outliving_count; /* allocations that were still alive when their scope ended */
    uint64_t break_count;
} aimdo_planner_info;

AIMDO_EXPORT int aimdo_planner_create(aimdo_device *device, void *stream, aimdo_planner **created);
/* Name 0 begins a pass. Any other enters a scope inside the present one. */
AIMDO_EXPORT int aimdo_planner_enter(aimdo_planner *planner, uint64_t name);
/* Returns 1 if the scope departed from every sequence known for it. */
AIMDO_EXPORT int aimdo_planner_leave(aimdo_planner *planner);
AIMDO_EXPORT int aimdo_planner_set_paused(aimdo_planner *planner, int paused);
AIMDO_EXPORT int aimdo_planner_follow(aimdo_planner *planner, void *stream);
/* From any thread. Leaves every scope, and refuses further passes. */
AIMDO_EXPORT void aimdo_planner_abort(aimdo_planner *planner);
AIMDO_EXPORT void aimdo_planner_describe(aimdo_planner *planner, aimdo_planner_info *info);
/* Aborts, and frees what no allocation uses. AIMDO_IN_USE while any is alive: call again. Fences.
 */
AIMDO_EXPORT int aimdo_planner_destroy(aimdo_planner *planner);

/* ---- The process's budget for RAM ----
 *
 * Our own RAM is staging, spilled tensors, locked pages of files, and whatever is only a copy. */

AIMDO_EXPORT uint64_t aimdo_available_ram_bytes(void);
AIMDO_EXPORT void aimdo_ram_set_limit(uint64_t limit_bytes);
AIMDO_EXPORT uint64_t aimdo_ram_own_bytes(void);
/* All that the caller holds itself, and could give back. */
AIMDO_EXPORT void aimdo_ram_set_callers_copies(uint64_t bytes);
/* Either may be less than nothing. The limit does not bind the program's own bytes. */
AIMDO_EXPORT int64_t aimdo_ram_room_for_copies(void);
AIMDO_EXPORT int64_t aimdo_ram_room_for_program(void);
/* What should be given back now. Ask a few times a second: a tensor may be waiting to spill. */
AIMDO_EXPORT uint64_t aimdo_ram_excess_bytes(void);
/* Gives back about that much of what is locked for weights, but nothing that a graph reads. Fences.
 */
AIMDO_EXPORT int aimdo_ram_unlock_weights(aimdo_device *device, uint64_t bytes);
/* What our reads have had from disks so far. See os_thread_disk_bytes(). */
AIMDO_EXPORT uint64_t aimdo_disk_bytes(void);

/* ---- Host memory that grows in place. One thread at a time may use a buffer. ---- */

AIMDO_EXPORT int aimdo_host_buffer_create(uint64_t capacity, aimdo_host_buffer **created);
AIMDO_EXPORT void *aimdo_host_buffer_address(const aimdo_host_buffer *buffer);
/* Gives it RAM up to `size`, and in the background for `ahead_bytes` more. */
AIMDO_EXPORT int aimdo_host_buffer_grow(aimdo_host_buffer *buffer, uint64_t size,
                                        uint64_t ahead_bytes);
/* All of it, untouched: a page takes RAM only once it is written to. */
AIMDO_EXPORT int aimdo_host_buffer_commit(aimdo_host_buffer *buffer);
AIMDO_EXPORT int aimdo_host_buffer_shrink(aimdo_host_buffer *buffer, uint64_t size);
AIMDO_EXPORT void aimdo_host_buffer_destroy(aimdo_host_buffer *buffer);
/* Exactly these bytes, for every device. */
AIMDO_EXPORT int aimdo_host_lock(aimdo_device *device, void *address, uint64_t size);
/* Whoever locked the span that starts there. No queued copy may be reading it. */
AIMDO_EXPORT int aimdo_host_unlock(aimdo_device *device, void *address);

/* ---- Page-locked memory for kernels to read, under the transfer plan's limit ---- */

typedef struct aimdo_locked_block {
    void *address;
    uint64_t on_device; /* 0 if kernels cannot read it */
    uint64_t locked_bytes;
    aimdo_host_buffer *buffer; /* NULL if the memory is the driver's own */
    uint64_t copy_bytes;       /* which count in the budget for RAM until it is freed */
} aimdo_locked_block;

/* The most that may be locked beside torch's share, staging included. UINT64_MAX while neither the
 * driver nor the system has shown a limit. */
AIMDO_EXPORT uint64_t aimdo_driver_lock_limit_bytes(aimdo_device *device);
/* All zeros if a limit, the RAM or the driver refuses. A forked child lacks the memory if it is
 * only a copy, or the driver's own. */
AIMDO_EXPORT void aimdo_locked_block_create(aimdo_device *device, uint64_t size, int is_only_a_copy,
                                            aimdo_locked_block *block);
/* It keeps its bytes. The driver's own memory stays locked until it is freed. Both fence. */
AIMDO_EXPORT int aimdo_locked_block_unlock(aimdo_device *device, aimdo_locked_block *block);
AIMDO_EXPORT int aimdo_locked_block_free(aimdo_device *device, aimdo_locked_block *block);

/* ---- Spilling: torch's allocations in page-locked RAM ---- */

typedef struct aimdo_spill_info {
    uint64_t lent_bytes;   /* which torch has been given, and has not freed */
    uint64_t locked_bytes; /* that, and what is kept for reuse */
    /* Running totals. */
    uint64_t overflowed_bytes; /* for want of VRAM, and not on request */
    uint64_t piece_bytes;      /* of that, pieces of expandable segments, which are never "lent" */
    uint64_t refusals;         /* for want of RAM */
    uint64_t captures;
} aimdo_spill_info;

/* Of a c10::DataPtr: the address, and the two words by which it is freed. */
#define AIMDO_DATA_POINTER_WORDS 3

typedef struct aimdo_move {
    uint64_t storage; /* the address of its data pointer */
    uint64_t other;   /* the same for its new memory */
    uint64_t size;
    uint64_t to_ram;
} aimdo_move;

/* The process's other Python threads, by the system's numbers. */
typedef struct aimdo_threads {
    uint64_t *ids;
    uint64_t count;
} aimdo_threads;

/* Turns a dispatch key on or off for this thread. It takes no lock, so a hook may call it. */
typedef void (*aimdo_key_setter)(uint16_t key, bool included);

/* The most RAM that may be lent. With 0, as at first, allocations fail when VRAM has no room. */
AIMDO_EXPORT void aimdo_spill_set_limit(aimdo_device *device, uint64_t limit_bytes);
/* A thread's allocations overflow only while it runs a model, or is watched. */
AIMDO_EXPORT void aimdo_thread_set_in_call(int in_call);
/* Or for a while after this, since what a call returns may fill the card. */
AIMDO_EXPORT void aimdo_thread_linger(void);
/* Ends that while for every thread, as when a model has gone. */
AIMDO_EXPORT void aimdo_threads_stop_lingering(void);
AIMDO_EXPORT int aimdo_thread_runs_a_model(void);
/* A watched thread has that key. It is watched from its first overflow, until it says otherwise. */
AIMDO_EXPORT void aimdo_spill_set_key(aimdo_key_setter set, uint16_t key);
AIMDO_EXPORT void aimdo_spill_watch_thread(int watched);
/* Whether Python sees this thread's operators, and makes room for them. */
AIMDO_EXPORT int aimdo_spill_is_watched(void);
/* The thread's next allocation is in RAM, or fails. */
AIMDO_EXPORT void aimdo_spill_ask_for_ram(int asked);
/* Until it says 0, the thread's large allocations are made of pages of this size, which are kept
 * for the next when they are freed. It vouches that all are for the stream that the last were for,
 * or else it has released those. */
AIMDO_EXPORT void aimdo_spill_use_pages(uint64_t page_bytes);
/* Whether an allocation of that size would be. */
AIMDO_EXPORT int aimdo_spill_is_paged(const aimdo_device *device, uint64_t size,
                                      uint64_t page_bytes);
/* Those that are idle. Fences. */
AIMDO_EXPORT void aimdo_spill_release_pages(aimdo_device *device);
/* Unlocks weights if RAM or the limit on locks has no room for that much, and fences only then. It
 * may wait for the caller's copies to be given back too. */
AIMDO_EXPORT int aimdo_spill_make_lockable(aimdo_device *device, uint64_t size);
AIMDO_EXPORT int aimdo_spill_is_in_ram(aimdo_device *device, uint64_t address);
AIMDO_EXPORT void aimdo_spill_describe(aimdo_device *device, aimdo_spill_info *info);
/* What torch could allocate if every weight gave way, but neither the ring nor the headroom. It may
 * be less than nothing. */
AIMDO_EXPORT int64_t aimdo_spill_room_bytes(aimdo_device *device);
/* Frees the RAM that is kept for reuse. Fences. Other threads may allocate meanwhile. */
AIMDO_EXPORT void aimdo_spill_trim(aimdo_device *device);
/* The same, for what has gone unused for that long. It fences only if there is any. */
AIMDO_EXPORT void aimdo_spill_trim_idle(aimdo_device *device, uint64_t idle_ns);
/* Queues a copy between VRAM and lent RAM, to follow what is on `stream` now. Returns its number.
 */
AIMDO_EXPORT int64_t aimdo_spill_copy(aimdo_device *device, uint64_t to, uint64_t from,
                                      uint64_t size, void *stream);
/* What is queued on `stream` from now on follows that copy. */
AIMDO_EXPORT int aimdo_spill_await_copy(aimdo_device *device, uint64_t number, void *stream);
/* Two storages' data pointers, given their addresses. Call it with the GIL. */
AIMDO_EXPORT void aimdo_spill_swap(uint64_t storage, uint64_t other);
/* Returns a figure that stays the same until one of them runs, or 0 if they do not sleep. */
AIMDO_EXPORT uint64_t aimdo_threads_await_sleep(const aimdo_threads *threads);
/* Copies each storage to its new memory, and swaps the two: all, or none. Call it with the GIL, and
 * from one thread at a time. It fences, unless the threads are as they were at `fenced_at`, since
 * when the caller has fenced, and has queued nothing that uses those storages. */
AIMDO_EXPORT int aimdo_spill_move(aimdo_device *device, const aimdo_move *moves, uint64_t count,
                                  const aimdo_threads *threads, uint64_t fenced_at);

/* ---- Copies, to and from a file that the caller has open ---- */

typedef struct aimdo_file_span {
    int64_t handle; /* the system's */
    uint64_t offset;
    uint64_t size;
    uint64_t cold; /* what is read need not stay in the system's cache */
} aimdo_file_span;

AIMDO_EXPORT int aimdo_copy_file_to_host(const aimdo_file_span *source, void *destination);
AIMDO_EXPORT int aimdo_copy_host_to_file(const aimdo_file_span *destination, const void *source);
/* These two are queued in order on `stream` when they return. */
AIMDO_EXPORT int aimdo_copy_host_to_device(aimdo_device *device, const void *source, uint64_t size,
                                           uint64_t destination, void *stream);
AIMDO_EXPORT int aimdo_copy_file_to_device(aimdo_device *device, const aimdo_file_span *source,
                                           uint64_t destination, void *stream);
/* The same from pageable memory, which it has read when it returns. */
AIMDO_EXPORT int aimdo_copy_pageable_to_device(aimdo_device *device, const void *source,
                                               uint64_t size, uint64_t destination, void *stream);
/* The same from a file that we opened. Fails if that has changed. */
AIMDO_EXPORT int aimdo_copy_extent_to_device(aimdo_device *device, aimdo_file *file,
                                             uint64_t offset, uint64_t size, uint64_t destination,
                                             void *stream);
/* Follows the work queued on `stream`, and is complete when it returns. */
AIMDO_EXPORT int aimdo_copy_device_to_file(aimdo_device *device, const aimdo_file_span *destination,
                                           uint64_t source, void *stream);

/* ---- Files that we open, which are never written ---- */

typedef enum aimdo_file_safety {
    AIMDO_FILE_UNGUARDED, /* a writer may come unannounced */
    AIMDO_FILE_GUARDED,
    AIMDO_FILE_COPIED,
} aimdo_file_safety;

/* The path is UTF-8 on Windows. Replacing the file by another of its name changes nothing here. */
AIMDO_EXPORT int aimdo_file_open(const char *path, aimdo_file **opened);
/* Runs of other files, which must outlast it, end to end. It can only be read, and closed. */
AIMDO_EXPORT int aimdo_file_join(aimdo_file *const *files, const uint64_t *offsets,
                                 const uint64_t *sizes, uint64_t count, aimdo_file **joined);
AIMDO_EXPORT uint64_t aimdo_file_size(const aimdo_file *file);
/* Reads `size` bytes at each offset, end to end. Fails if the file has changed since it opened. */
AIMDO_EXPORT int aimdo_file_read(aimdo_file *file, const uint64_t *offsets, uint64_t count,
                                 uint64_t size, void *destination);
AIMDO_EXPORT int64_t aimdo_file_handle(const aimdo_file *file);
/* A mapping of all of it, which lasts until the close; or NULL. Unless the file is guarded, reading
 * it may end the process. */
AIMDO_EXPORT void *aimdo_file_read_only_view(aimdo_file *file);
/* Takes that view out of the process's resident set. Returns 1 if it could. */
AIMDO_EXPORT int aimdo_file_page_out_view(aimdo_file *file);
/* From now on, its bytes and views are copied aside before anyone writes to it, if the system gives
 * notice. The path is absolute. */
AIMDO_EXPORT void aimdo_file_guard(aimdo_file *file, const char *path);
/* A child is given no notice, or each would make a copy of its own. */
AIMDO_EXPORT void aimdo_file_after_fork(aimdo_file *file);
/* Makes that copy now, if it can. */
AIMDO_EXPORT void aimdo_file_copy_aside(aimdo_file *file);
/* Whether a device may read a locked run of it that was mapped before any copy. Ask again with
 * `queued` once such work is queued: if it still may, a writer waits for that work. */
AIMDO_EXPORT int aimdo_file_may_be_read_in_place(aimdo_file *file, aimdo_device *device,
                                                 int queued);
/* Its `aimdo_file_safety`. */
AIMDO_EXPORT int aimdo_file_safety_of(const aimdo_file *file);
/* After the guard, for a caller who has no use for the handle: it is closed if many are open. */
AIMDO_EXPORT void aimdo_file_spare_handle(aimdo_file *file);
AIMDO_EXPORT void aimdo_file_close(aimdo_file *file);

/* Bytes of a file that are page-locked in the system's cache, under the transfer plan's limit. */
typedef struct aimdo_locked_run {
    void *mapping;
    uint64_t locked_bytes;
    void *address;
    uint64_t on_device; /* 0 if kernels cannot read it */
} aimdo_locked_run;

/* `locked` is all zeros, and stays so if a limit, the RAM or the driver refuses. */
AIMDO_EXPORT void aimdo_locked_run_create(aimdo_device *device, aimdo_file *file, uint64_t offset,
                                          uint64_t size, aimdo_locked_run *locked);
/* Fences. It may be repeated after a failure. */
AIMDO_EXPORT int aimdo_locked_runs_free(aimdo_device *device, aimdo_locked_run *runs,
                                        uint64_t count);

/* A copy-on-write mapping of those bytes, or NULL. The file must outlast it. */
AIMDO_EXPORT aimdo_file_view *aimdo_file_view_create(aimdo_file *file, uint64_t offset,
                                                     uint64_t size);
AIMDO_EXPORT void *aimdo_file_view_address(const aimdo_file_view *view);
/* For any copy-on-write mapping. 0 if no page of it has been written to, and the system can tell.
 */
AIMDO_EXPORT int aimdo_may_be_written(const void *address, uint64_t size);
/* 1 if it is known to hold just what the file does, and otherwise 0. */
AIMDO_EXPORT int aimdo_file_view_is_unwritten(aimdo_file_view *view);
/* Gives it memory of its own, at the same address, unless the system keeps writers out. Fails if
 * there is no room, or if the file changed first. */
AIMDO_EXPORT int aimdo_file_view_detach(aimdo_file_view *view);
AIMDO_EXPORT void aimdo_file_view_destroy(aimdo_file_view *view);

/* ---- Transfer ---- */

typedef struct aimdo_transfer_plan {
    uint64_t ring_bytes;
    uint64_t ring_page_bytes;
    uint64_t staging_bytes;
    uint64_t pinned_limit_bytes; /* staging included */
} aimdo_transfer_plan;

typedef struct aimdo_transfer_info {
    uint64_t pinned_host_bytes;
    uint64_t uploaded_bytes;
    uint64_t stall_ns;
    uint64_t repeated_bytes; /* a set's: read from the ring soon after an earlier use */
    uint64_t resent_bytes;   /* of those, what had to be uploaded again */
    uint64_t ram_is_short;   /* a set's: some of its files' bytes have no place in RAM */
    uint64_t staging_bytes;  /* this and the rest: always the whole device's */
    uint64_t ring_bytes;
    uint64_t lease_count;
    uint64_t leases_granted;
    uint64_t copy_stream;
} aimdo_transfer_info;

/* The last timed pass that the device has finished. */
typedef struct aimdo_pass {
    uint64_t duration_ns;
    uint64_t stall_ns;
    uint64_t uploaded_bytes;
    uint64_t reading_ns;      /* from files, summed over threads */
    uint64_t staging_wait_ns; /* of those threads, for the bus */
} aimdo_pass;

typedef struct aimdo_weight_spec {
    uint64_t source; /* an address, or an offset in `file`; valid until the set is closed */
    uint64_t size;
    uint64_t offset;      /* its home in the VBAR */
    uint32_t page_locked; /* by its owner */
    uint32_t used_before; /* so it is worth page-locking the first time that it streams */
    aimdo_file *file;
    uint32_t embedding;     /* only its rows are read */
    uint32_t on_demand;     /* it may never be read whole, so it is not prefetched before a lease */
    uint64_t derived_bytes; /* unless 0, the size of its home, which the caller fills */
    uint64_t writable;      /* its source is whole pages of RAM, which the core may write to */
} aimdo_weight_spec;

/* Ring and staging are allocated on first need, and freed here when their size changes. */
AIMDO_EXPORT int aimdo_transfer_set_plan(aimdo_device *device, const aimdo_transfer_plan *plan);
/* Says that a model's call begins, and prefetches for it. A hint. */
AIMDO_EXPORT void aimdo_transfer_begin_call(aimdo_device *device);
/* What is queued on `later` from now on follows what is on `earlier` now. */
AIMDO_EXPORT int aimdo_transfer_order(aimdo_device *device, void *later, void *earlier);
/* Never 0, and never reused. */
AIMDO_EXPORT uint64_t aimdo_thread_number(void);
/* For a caller that was interrupted, and may have lost track. The first ends the calling thread's
 * leases, but for those taken at home. The second ends all of that thread's. */
AIMDO_EXPORT void aimdo_transfer_abandon_operation(aimdo_device *device);
AIMDO_EXPORT void aimdo_transfer_abandon_thread(aimdo_device *device, uint64_t thread);
/* Gives the ring's memory back until a weight next streams. Fences. */
AIMDO_EXPORT int aimdo_transfer_rest(aimdo_device *device);
/* Waits until no upload reads host memory. */
AIMDO_EXPORT int aimdo_transfer_drain(aimdo_device *device);
/* For one set, or with NULL for the device, closed sets' totals included. */
AIMDO_EXPORT void aimdo_transfer_describe(aimdo_device *device, aimdo_weights *set,
                                          aimdo_transfer_info *info);

/* The order of `specs` is the first guess at the order of use. The VBAR must outlive the set.
 * Without virtual memory, the pages that a weight spans come and go together. */
AIMDO_EXPORT int aimdo_weights_create(aimdo_vbar *vbar, const aimdo_weight_spec *specs,
                                      uint64_t count, aimdo_weights **created);
AIMDO_EXPORT aimdo_weight *aimdo_weights_at(aimdo_weights *set, uint64_t index);
/* Gives every weight a new home, and keeps the pages and the page locks. Returns 1, or 0 with
 * nothing changed if any is leased. Needs virtual memory. Fences. */
AIMDO_EXPORT int aimdo_weights_move(aimdo_weights *set, const uint64_t *offsets);
/* Returns the bytes of those that are resident, and sets a byte for each unless it is NULL. */
AIMDO_EXPORT uint64_t aimdo_weights_list_resident(aimdo_weights *set, uint8_t *resident);
/* These time the work that is queued on `stream` between them. */
AIMDO_EXPORT void aimdo_weights_begin_pass(aimdo_weights *set, void *stream);
AIMDO_EXPORT void aimdo_weights_end_pass(aimdo_weights *set, void *stream);
AIMDO_EXPORT void aimdo_weights_describe_pass(aimdo_weights *set, aimdo_pass *pass);
/* Starts to upload some of the weights with homes below `end` that have never been uploaded. A
 * hint. Returns 1 if more are left. */
AIMDO_EXPORT int aimdo_weights_preload(aimdo_weights *set, uint64_t end);
/* Call after a pass. Unlocks the host pages of weights that no longer stream, and those that
 * exceed the driver's limit. */
AIMDO_EXPORT int aimdo_weights_settle(aimdo_weights *set);
/* As aimdo_weight_bring_back(), for all of them. */
AIMDO_EXPORT int aimdo_weights_bring_back(aimdo_weights *set);
/* Lets go of host memory and of all pages that are not leased. Leases stay valid. Fences. */
AIMDO_EXPORT int aimdo_weights_close(aimdo_weights *set);
/* What was written at home is lost. */
AIMDO_EXPORT int aimdo_weights_destroy(aimdo_weights *set);

/* Leases the weight: returns a device address (> 0) that holds its bytes for work queued on
 * `stream` from now until the release, or 0 if even evicting everything makes no room. */
AIMDO_EXPORT int64_t aimdo_weight_acquire(aimdo_weight *weight, void *stream);
/* The same, but always at the weight's home, so that no other weight ever has that address. */
AIMDO_EXPORT int64_t aimdo_weight_acquire_at_home(aimdo_weight *weight, void *stream);
/* For a kernel that reads little of it: with no room at home, it may be read in host memory. */
AIMDO_EXPORT int64_t aimdo_weight_acquire_rows(aimdo_weight *weight, void *stream);
/* At home, or 0 unless it may stay there. For a graph, it is the same as the last. */
AIMDO_EXPORT int64_t aimdo_weight_acquire_if_room(aimdo_weight *weight, void *stream);
/* A derived weight's home holds what the caller computes from its source. The calls above give that
 * home or 0, never the ring. If it needs deriving, this thread alone holds it, and must fill it on
 * `stream` and then mark it. Either way the source's bytes are leased in the ring, if it has room.
 */
AIMDO_EXPORT int aimdo_weight_needs_deriving(aimdo_weight *weight);
AIMDO_EXPORT int64_t aimdo_weight_acquire_stored(aimdo_weight *weight, void *stream);
AIMDO_EXPORT int aimdo_weight_mark_derived(aimdo_weight *weight, void *stream);
/* What the caller computes has changed. Its source has not, and so stays page-locked. */
AIMDO_EXPORT int aimdo_weight_derive_anew(aimdo_weight *weight);
/* Work on `stream` will write to a writable weight, at an address that this thread has leased. What
 * is written at home stays there until it gives way. Nothing may be captured. */
AIMDO_EXPORT int aimdo_weight_will_write(aimdo_weight *weight, uint64_t address, void *stream);
/* On success its source has its true bytes. Evictions, moves and drops do this by themselves. */
AIMDO_EXPORT int aimdo_weight_bring_back(aimdo_weight *weight);
/* Nobody will read it again, so what was written need not be brought back. */
AIMDO_EXPORT void aimdo_weight_discard(aimdo_weight *weight);
AIMDO_EXPORT int aimdo_weight_is_resident(aimdo_weight *weight);
/* Whether it is resident, and its source holds RAM in vain. */
AIMDO_EXPORT int aimdo_weight_needs_no_ram(aimdo_weight *weight);
/* For a writable source that is empty. The core fills it, but not while the weight is resident. */
AIMDO_EXPORT int aimdo_weight_change_to_blank(aimdo_weight *weight, const aimdo_weight_spec *spec);
/* On the thread that took the lease. */
AIMDO_EXPORT int aimdo_weight_release(aimdo_weight *weight, uint64_t address, void *stream);
/* Fast paths for a lease at home and its release, on a device where nothing streams. They make no
 * driver call and never wait, so a caller may keep the GIL. Otherwise they do nothing, and give 0.
 * Either may be paired with the slow path. */
AIMDO_EXPORT int64_t aimdo_weight_pin(aimdo_weight *weight);
AIMDO_EXPORT int aimdo_weight_unpin(aimdo_weight *weight);
/* Faster still: see device/hazard.h. A ticket is for a leased address that is the weight's home,
 * under the same conditions, or else 0. The words are 64 bits each, and one thread of the process
 * at a time may use them. */
enum { AIMDO_HAZARD_EPOCH, AIMDO_HAZARD_BEGIN, AIMDO_HAZARD_END, AIMDO_HAZARD_WORDS };
AIMDO_EXPORT int64_t aimdo_weight_ticket(aimdo_weight *weight, uint64_t address);
AIMDO_EXPORT void *aimdo_hazard_words(void);
AIMDO_EXPORT void aimdo_hazard_revoke(void);
/* Unlocks its host pages and waits for its uploads, so that those host bytes may change. The next
 * lease at home uploads about that range, and fences unless another has done so since. */
AIMDO_EXPORT int aimdo_weight_invalidate(aimdo_weight *weight, uint64_t begin, uint64_t end);
/* For the same bytes elsewhere, so its home stays valid. On return nothing reads the old ones. */
AIMDO_EXPORT int aimdo_weight_change_source(aimdo_weight *weight, const aimdo_weight_spec *spec);
/* Lets go of its host memory, and further leases get AIMDO_CLOSED. Returns 1 if its place and its
 * home are now vacant, or 0 while it is leased: call again. */
AIMDO_EXPORT int aimdo_weight_drop(aimdo_weight *weight);
/* Adds a weight at a vacant place, whose handle it takes over, or just past the last. Without
 * virtual memory it may trim, and returns 0, leaving the place vacant, if that does. Otherwise 1.
 */
AIMDO_EXPORT int aimdo_weights_put(aimdo_weights *set, uint64_t index,
                                   const aimdo_weight_spec *spec);
/* Frees the pages that hold no home. Returns 1, or 0 if a lease is in the way. Fences. */
AIMDO_EXPORT int aimdo_weights_trim(aimdo_weights *set);

/* ---- Graphs: what a captured one reads. The caller captures and launches it. ---- */

AIMDO_EXPORT int aimdo_graph_create(aimdo_device *device, aimdo_graph **created);
/* These go round the capture, in which weights can then be leased. One at a time. Fences. */
AIMDO_EXPORT int aimdo_graph_begin_recording(aimdo_graph *graph);
AIMDO_EXPORT void aimdo_graph_end_recording(aimdo_graph *graph);
/* These go round each launch, which must not be made if the first fails: AIMDO_EXHAUSTED and
 * AIMDO_IN_USE may pass, but AIMDO_OUTDATED lasts. No weight may change in between. */
AIMDO_EXPORT int aimdo_graph_begin_launch(aimdo_graph *graph, void *stream);
AIMDO_EXPORT int aimdo_graph_end_launch(aimdo_graph *graph, void *stream);
/* Once a launch has begun: a weight whose home must be derived first, or NULL. */
AIMDO_EXPORT aimdo_weight *aimdo_graph_next_underived(aimdo_graph *graph);
/* Outdates it, and lets go of what it held. May be repeated. */
AIMDO_EXPORT int aimdo_graph_close(aimdo_graph *graph);
AIMDO_EXPORT int aimdo_graph_destroy(aimdo_graph *graph);

#endif
