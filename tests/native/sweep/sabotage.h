/* Makes the Nth call of one kind fail: a driver call, a host allocation, or a file access. */
#ifndef AIMDO_SABOTAGE_H
#define AIMDO_SABOTAGE_H

#include "../check.h"

typedef enum sabotage_kind { KIND_DRIVER, KIND_HOST, KIND_FILE } sabotage_kind;

/* After `skipped` good calls, `count` fail. */
void sabotage(sabotage_kind kind, uint64_t skipped, uint64_t count);
uint64_t sabotaged_so_far(void);
/* From now on the system has none available. */
void take_all_ram(void);

/* build.py points the core at these, in place of the functions without the prefix. */
void *failing_malloc(size_t size);
void *failing_calloc(size_t count, size_t size);
void *failing_realloc(void *old, size_t size);
void *failing_os_reserve(size_t size);
bool failing_os_commit(void *address, size_t size);
bool failing_os_decommit(void *address, size_t size);
os_thread *failing_os_thread_start(void (*run)(void *), void *argument);
void *failing_os_map_shared(os_file file, uint64_t offset, size_t size);
int failing_os_file_open(const char *path, os_file *file);
int failing_os_file_describe(os_file file, os_file_state *state);
int failing_os_file_read(os_file file, uint64_t offset, void *destination, uint64_t *size);
int failing_os_file_read_direct(os_file file, uint64_t offset, void *destination, uint64_t *size);
bool failing_os_file_is_cached(os_file file, uint64_t offset, uint64_t size);
os_ram failing_os_measure_ram(void);
int failing_os_file_write(os_file file, uint64_t offset, const void *source, uint64_t *size);

#endif
