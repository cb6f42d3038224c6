/* A device in host memory. It is stricter than a real one: what a GPU would get wrong in silence
 * is counted as a violation. The calling thread stands for the default stream. */
#ifndef AIMDO_SIM_H
#define AIMDO_SIM_H

#include "aimdo.h"
#include "base/driver.h"
#include "base/os.h"

enum {
    SIM_INVALID_VALUE = 1,
    SIM_NO_SUCH_DEVICE = 101,
    SIM_ALREADY_LOCKED = 712,
    SIM_NOT_LOCKED = 713
};

typedef struct aimdo_sim_info {
    uint64_t capacity_bytes, used_bytes, locked_host_bytes;
    uint64_t reservations, fences, violations, injected_failures;
    /* Locks of part pages, and unlocks of what is not locked: legal, but never the engine's doing.
     */
    uint64_t loose_locks;
    uint64_t call_count;
    uint64_t second_capacity_bytes, second_used_bytes, second_call_count;
    uint64_t lock_limit_bytes, refused_locks;
    uint64_t allocated_host_bytes; /* of what is locked, the driver's own memory */
} aimdo_sim_info;

typedef struct aimdo_sim_graph aimdo_sim_graph;

/* ---- Controls, for aimdo_sim/_controls.py ---- */

/* Call before the device is opened. */
AIMDO_EXPORT void aimdo_sim_set_capacity(uint64_t bytes);
/* The same for device 1, which otherwise does not exist. The other controls are device 0's. */
AIMDO_EXPORT void aimdo_sim_add_second_card(uint64_t bytes);
/* Processes that give the same name draw on one device's memory. Call it first. */
AIMDO_EXPORT void aimdo_sim_share(const char *name);
AIMDO_EXPORT void aimdo_sim_describe(aimdo_sim_info *info);
/* As torch allocates: through the pressure hook. Returns the driver's code. */
AIMDO_EXPORT int aimdo_sim_allocate(uint64_t bytes);
/* Shows that device's hook an allocation of nothing. */
AIMDO_EXPORT void aimdo_sim_provoke(int ordinal);
/* An allocation with an address, which is good only for freeing, unless it is a planner's. */
AIMDO_EXPORT int aimdo_sim_malloc(uint64_t *address, uint64_t bytes, int ordered, void *stream);
AIMDO_EXPORT int aimdo_sim_free_address(uint64_t address, int ordered, void *stream);
/* From now on, large CPU tensors take the device's memory if they are made in a model's call, or by
 * a watched thread. False if torch's allocator cannot be hooked. */
AIMDO_EXPORT int aimdo_sim_count_tensors(void);
/* The same for all that this thread makes. */
AIMDO_EXPORT void aimdo_sim_count_this_thread(int counted);
AIMDO_EXPORT int aimdo_sim_is_counted(uint64_t address);
/* As another process allocates: unseen. */
AIMDO_EXPORT int aimdo_sim_allocate_unseen(uint64_t bytes);
AIMDO_EXPORT void aimdo_sim_free(uint64_t bytes);
/* An allocation that does not fit takes this long to say so, while other threads go on. */
AIMDO_EXPORT void aimdo_sim_delay_refusals(uint64_t delay_ns);
/* After `skipped` good calls of the table's entry `call` (or of any, for ""), `count` fail. */
AIMDO_EXPORT void aimdo_sim_fail(const char *call, uint64_t skipped, uint64_t count, int code);
/* The most host memory that can be page-locked, by whatever call. 0 for no limit. */
AIMDO_EXPORT void aimdo_sim_limit_locks(uint64_t bytes);
AIMDO_EXPORT void aimdo_sim_set_capturing(int capturing);
AIMDO_EXPORT void *aimdo_sim_create_stream(void);
/* Each copy on the stream starts this late. */
AIMDO_EXPORT void aimdo_sim_delay_stream(void *stream, uint64_t delay_ns);
/* Stands for a kernel that reads device memory. */
AIMDO_EXPORT int aimdo_sim_download(void *destination, uint64_t source, uint64_t size,
                                    void *stream);
AIMDO_EXPORT void aimdo_sim_wait_for_stream(void *stream);
/* Between these, that stream's work goes into a graph. The hooks are not told. */
AIMDO_EXPORT void aimdo_sim_begin_graph(void *stream);
/* NULL if a stream that was forked has not been joined. */
AIMDO_EXPORT aimdo_sim_graph *aimdo_sim_end_graph(void);
AIMDO_EXPORT int aimdo_sim_launch_graph(aimdo_sim_graph *graph, void *stream);
/* Once its launches are over. */
AIMDO_EXPORT void aimdo_sim_destroy_graph(aimdo_sim_graph *graph);

/* ---- Between its files, lowest first: state, memory, graphs, streams, and a driver.
 * `sim_lock` guards all of its state. ---- */

extern os_mutex sim_lock;
extern aimdo_sim_info sim;

extern _Thread_local unsigned sim_card; /* the current one */
/* Whether this thread has made the device current. The driver in front keeps it up to date. */
extern _Thread_local bool sim_entered;
/* Whether its calls are torch's own. Injected failures are meant for the core's. */
extern _Thread_local bool sim_calls_for_torch;

uint64_t sim_free_bytes(unsigned card);
bool sim_take(unsigned card, uint64_t bytes);
void sim_give(unsigned card, uint64_t bytes);
/* An injected failure of that very name, for a call that has begun. */
int sim_failure_of(const char *name);
/* Takes the lock, unless it returns an injected failure. */
int sim_begin(const char *call);
/* Drops the lock, and passes the code on. */
int sim_end(int code);
int sim_violation(void);
/* An address that is never given twice, and that tells the size of its allocation. */
uint64_t sim_token_for(uint64_t size);
/* 0 if it is no such address. */
uint64_t sim_size_of_token(uint64_t address);
typedef enum sim_host_kind {
    HOST_PAGEABLE,
    HOST_LOCKED,
    HOST_LOCKED_FILE,
    HOST_STRADDLING
} sim_host_kind;
sim_host_kind sim_classify_host(const void *address, uint64_t size);

typedef struct sim_copy {
    void *destination;
    const void *source;
    uint64_t size, device_address; /* 0 for a kernel that reads host memory */
    sim_host_kind source_kind;
} sim_copy;
void sim_perform_copy(sim_copy copy);

bool sim_is_captured(const void *stream);
bool sim_event_is_captured(const void *event);
int sim_capture_copy(const void *stream, sim_copy copy);
int sim_capture_record(const void *stream, const void *event);
int sim_capture_wait(void *stream, const void *event);
void sim_run_graph(aimdo_sim_graph *graph);

int sim_reserve(uint64_t size, uint64_t *address);
int sim_unreserve(uint64_t address, uint64_t size);
int sim_create_page(const driver_device *device, uint64_t size, uint64_t *handle);
int sim_release_page(uint64_t handle);
int sim_map_page(uint64_t address, uint64_t size, uint64_t handle);
int sim_unmap_page(uint64_t address, uint64_t size);
int sim_enable_page(const driver_device *device, uint64_t address, uint64_t size);
int sim_allocate(uint64_t size, uint64_t *address);
int sim_free(uint64_t address, uint64_t *size);
int sim_lock_host(void *address, uint64_t size);
int sim_lock_read_only(void *address, uint64_t size);
int sim_unlock_host(void *address);
int sim_locate_locked(void *address, uint64_t *on_device);
int sim_allocate_locked(uint64_t size, void **address);
int sim_free_locked(void *address);

int sim_synchronize(void);
int sim_create_stream(void **stream);
int sim_wait_for_stream(void *stream);
int sim_upload(uint64_t destination, const void *source, uint64_t size, void *stream);
int sim_download(void *destination, uint64_t source, uint64_t size, void *stream);
int sim_create_event(driver_event_kind kind, void **event);
int sim_destroy_event(void *event);
int sim_record_event(void *event, void *stream);
int sim_query_event(void *event);
int sim_wait_for_event(void *event);
int sim_order_after_event(void *stream, void *event);
int sim_elapsed_ms(float *ms, void *start, void *end);

#endif
