/* All that the core and the driver tables need from an operating system. One folder implements it
 * per OS, and no other file includes a system header beyond C11's. Nothing here exits or logs. */
#ifndef AIMDO_OS_H
#define AIMDO_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Room for a pthread object on any 64-bit ABI; SRWLOCK and CONDITION_VARIABLE are smaller. */
typedef struct os_mutex {
    uint64_t opaque[8];
} os_mutex;
typedef struct os_cond {
    uint64_t opaque[8];
} os_cond;
typedef struct os_thread os_thread;
typedef void (*os_function)(void);

/* All zeros is an unlocked mutex, and a condition with no waiter. Neither needs destroying.
 * Mutexes are not recursive. */
void os_lock(os_mutex *mutex);
bool os_try_lock(os_mutex *mutex);
void os_unlock(os_mutex *mutex);
void os_wait(os_cond *cond, os_mutex *mutex);
/* May end sooner, unwoken. */
void os_wait_at_most(os_cond *cond, os_mutex *mutex, uint64_t duration_ns);
void os_wake_all(os_cond *cond);

/* NULL on failure. The thread takes no signals. */
os_thread *os_thread_start(void (*run)(void *), void *argument);
void os_thread_join(os_thread *thread);
unsigned os_cpu_count(void);
/* For a thread of this process, by the system's number. False if it waits, or is gone. `progress`
 * stays the same for as long as it does not run. */
bool os_thread_is_running(uint64_t id, uint64_t *progress);
/* Makes each thread of the process pass a memory fence. The first must have returned true. */
bool os_can_fence_all_threads(void);
void os_fence_all_threads(void);

uint64_t os_now_ns(void);
/* Never ends early. */
void os_sleep_ns(uint64_t duration_ns);

size_t os_page_bytes(void);

/* All are capped by a container's limit. */
typedef struct os_ram {
    uint64_t total_bytes, available_bytes;
    uint64_t cacheable_bytes; /* for files, which need no room under Windows' commit limit */
} os_ram;

os_ram os_measure_ram(void);

static inline uint64_t os_total_ram_bytes(void) { return os_measure_ram().total_bytes; }

static inline uint64_t os_available_ram_bytes(void) { return os_measure_ram().available_bytes; }

/* Raises the limit on open files by that many, as far as is allowed. Returns the limit. */
uint64_t os_allow_more_files(uint64_t count);

/* Host mappings. Reserved addresses are inaccessible, and cost no RAM, until committed. */
void *os_reserve(size_t size);
bool os_commit(void *address, size_t size);
bool os_decommit(void *address, size_t size);
void os_unreserve(void *address, size_t size);
/* A hint. They are several times quicker to fill and to page-lock. */
void os_prefer_huge_pages(void *address, size_t size);
/* A forked child then lacks these pages. Linux would copy them at once if they are page-locked. */
void os_keep_from_children(void *address, size_t size);

/* Zeros at first, and the same memory in each of this user's processes that gives the name. It is
 * never unmapped. NULL on failure. */
void *os_share_memory(const char *name, size_t size);

/* Files, which we open only for reading. Windows keeps writers out while one is open; Linux cannot.
 */
typedef struct os_file {
    intptr_t handle;
} os_file;

typedef struct os_file_state {
    uint64_t size, written_at;
    uint64_t changed_at;     /* unlike `written_at`, no program can set it back */
    uint64_t attributes;     /* a digest of its links, mode and owner */
    uint64_t volume, number; /* which file it is */
} os_file_state;

static inline bool os_same_file(const os_file_state *a, const os_file_state *b) {
    return a->volume == b->volume && a->number == b->number;
}

/* A multiple of every system's granularity for the offset of a mapping. */
#define OS_MAPPING_ALIGNMENT 65536U

/* A multiple of every disk's sector. */
#define OS_DIRECT_ALIGNMENT 4096U

/* These six return 0 or the system's error code. The path is UTF-8 on Windows. */
int os_file_open(const char *path, os_file *file);
int os_file_describe(os_file file, os_file_state *state);
/* May read less than `*size`, and sets it to how much: 0 at the end of the file. */
int os_file_read(os_file file, uint64_t offset, void *destination, uint64_t *size);
/* The same, but the system reads no further ahead, where it can be told. */
int os_file_read_exactly(os_file file, uint64_t offset, void *destination, uint64_t *size);
/* The same past the system's cache, which some file systems refuse. The offset, the destination and
 * the size are aligned. */
int os_file_read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size);
/* Likewise may write less. */
int os_file_write(os_file file, uint64_t offset, const void *source, uint64_t *size);
/* What this thread has had read from disks so far. Windows tells only of direct reads. */
uint64_t os_thread_disk_bytes(void);
/* Whether the system's cache seems to hold these bytes. False if it does not say. */
bool os_file_is_cached(os_file file, uint64_t offset, uint64_t size);
/* A hint that the system need not keep these bytes in its cache. */
void os_file_uncache(os_file file, uint64_t offset, uint64_t size);
void os_file_close(os_file file);
/* NULL on failure. On Linux, touching a page that the file has since lost ends the process. */
void *os_map_shared(os_file file, uint64_t offset, size_t size);
void *os_map_copy_on_write(os_file file, uint64_t offset, size_t size);
void os_unmap(void *address, size_t size);
/* Starts to read what the cache lacks of a mapping. Neither this nor a fault reads further. */
void os_read_mapping_exactly(void *address, size_t size);
/* Takes a shared mapping's pages out of the process's resident set. They come back on use. */
bool os_page_out_mapping(void *address, size_t size);
/* As memcpy, but it stops at a page that the file has lost, and returns false. */
bool os_copy_mapped(void *destination, const void *source, size_t size);
/* False if no page of a copy-on-write mapping has been written to, and the system can tell. */
bool os_may_be_written(const void *address, size_t size);

/* ---- Keeping a file's bytes from its writers ---- */

/* Where the system does that itself, the rest of this section does nothing, and fails. */
bool os_keeps_writers_out(void);

#define OS_PATH_BYTES 4096
/* The present name of the file behind the whole of one mapping. */
bool os_mapped_path(const void *address, size_t size, char path[OS_PATH_BYTES]);
/* A second mapping of some pages of a shared one, or NULL. */
void *os_map_again(void *address, size_t size);
/* Whether every writer goes through this kernel, as none need on a network or under FUSE. */
bool os_file_is_local(os_file file);
/* Makes the system ask the file's server, so that the next description is not from its cache. */
void os_file_refresh(os_file file);
/* Waits until a write would give the file another `changed_at`. */
void os_file_await_tick(const os_file_state *state);
/* Makes `file` a handle of what `other` is one of. */
bool os_file_redirect(os_file file, os_file other);

typedef struct os_view {
    void *address;
    size_t size;
    bool copy_on_write; /* or else it is shared, and read-only */
} os_view;

/* Puts a copy of what it holds at the same addresses, while others read it. The copy takes the room
 * that a writer of `path` is least likely to need. If it is a file, `*copy` is a handle for the
 * caller to close, and otherwise -1. */
bool os_detach_view(os_view view, const char *path, uint64_t deadline_ns, os_file *copy);
/* Puts those bytes of a file at its addresses. */
bool os_remap_view(os_view view, os_file file, uint64_t offset);

/* Whoever opens the file for writing, or truncates it, waits until this returns or until the
 * deadline. It runs once, on a thread of ours. */
typedef void (*os_before_write)(void *argument, uint64_t deadline_ns);
typedef struct os_watch os_watch;

/* NULL if the system gives no notice for this file. A watch takes none of the program's descriptors
 * or signals. After a fork it is dead in the child, which may still end it. */
os_watch *os_watch_start(const char *path, const os_file_state *which, os_before_write callback,
                         void *argument);
/* Whether no writer has been let in yet. One is, at the deadline, even if the process is stopped.
 */
bool os_watch_holds(os_watch *watch);
/* Lets writers in from now on. Both wait for the callback, if that is running. */
void os_watch_release(os_watch *watch);
void os_watch_end(os_watch *watch);

/* Finds a library that the process has already loaded, and never loads one. */
void *os_loaded_library(const char *name);
/* The library from which the loaded module `importer` takes `symbol`, or NULL. */
void *os_library_behind(const char *importer, const char *symbol);
/* Loads one from the system's own folders, or from a full path with Windows' %variables%. */
void *os_system_library(const char *name);
os_function os_symbol(void *library, const char *name);
/* In UTF-8 on Windows. Empty if it is not known. */
void os_library_path(void *library, char *path, size_t size);

/* These change pointers in the loaded modules whose file names start with one of the
 * NULL-terminated `prefixes`, or whose os_library_path() is one, and return how many. The first
 * looks in writable data, by value. */
int os_rebind_data(const char *const *prefixes, os_function from, os_function to);
int os_rebind_import(const char *const *prefixes, const char *name, os_function to);

/* How a vendor's runtime names a GPU to the system. What it does not know is zero. */
typedef struct os_adapter_id {
    char luid[8];
    unsigned node_mask;
    char pci_bus_id[32];
} os_adapter_id;

typedef struct os_adapter {
    bool is_paged;            /* allocations beyond VRAM go to system RAM, and do not fail */
    uint64_t dedicated_bytes; /* of its memory, what is not the system's RAM; 0 if not known */
    void *handle;             /* NULL if the system gives no budget for it */
    unsigned node;
} os_adapter;

/* For this process. The usage leaves out what it has paged out. */
typedef struct os_budget {
    uint64_t allowed_bytes, used_bytes;
} os_budget;

/* The GPU's own, or the RAM that it can reach. */
typedef enum os_memory_kind { OS_LOCAL_MEMORY, OS_SHARED_MEMORY } os_memory_kind;

void os_adapter_find(const os_adapter_id *id, os_adapter *adapter);
bool os_adapter_budget(const os_adapter *adapter, os_memory_kind kind, os_budget *reading);
/* Of its dedicated memory, what all programs use. False if the system does not say. */
bool os_adapter_usage(const os_adapter_id *id, uint64_t *used_bytes);

#endif
