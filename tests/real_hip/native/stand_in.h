/* A stand-in for the amdgpu kernel driver and libdrm, preloaded under AMD's HIP and HSA runtimes.
 *
 * It has one card, with a page table that faults, and queues that do copies and fills. It runs no
 * other kernel. What would hang or fault a GPU aborts the process, with a message. */
#ifndef AIMDO_STAND_IN_H
#define AIMDO_STAND_IN_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define PAGE_BYTES 4096U
/* As in topology.py. */
#define GPU_ID 4242U
#define RENDER_MINOR 128
/* The GPU's clock runs at 100 MHz. */
#define NS_PER_TICK 10U

/* ---- Controls, for rig.py ---- */

EXPORT uint64_t gpu_used_bytes(void);
/* How many buffers have found no room. */
EXPORT int gpu_refusal_count(void);
/* Meanwhile a fill stands for a long kernel: it holds up its own queue, and no other. */
EXPORT void gpu_hold_fills(int held);
/* At once, and through the page table, as a kernel of the program's own would. */
EXPORT void gpu_run_copy(uint64_t destination, uint64_t source, uint64_t size);

/* ---- Between its files, lowest first. `gpu_lock` is held for all that follow it. ---- */

/* card.c */
__attribute__((noreturn, format(printf, 1, 2))) void gpu_fault(const char *format, ...);
void *allocated(uint64_t size);
uint64_t now_ns(void);
int file_in_ram(const char *name);
/* One file holds all the memory that is not the process's own, and stands for each device node. */
typedef struct card {
    int file;
    uint64_t inode, capacity_bytes;
    char *memory;     /* all of the file */
    bool cpu_visible; /* VRAM can be used by the CPU, whose torch then stands for kernels */
} card;
extern card gpu;
int card_open(void);
bool card_is_behind(int file);
extern pthread_mutex_t gpu_lock;

/* As in the kernel, a handle, an import or a CPU mapping keeps a buffer alive. */
typedef struct amdgpu_bo {
    uint64_t address, size;
    uint64_t offset; /* in the card's file; 0 for the process's own memory */
    char *host;
    unsigned references;
    bool in_vram, mapped_by_cpu;
    struct amdgpu_bo *next;
} buffer;

/* page_table.c */
/* False if another buffer is mapped there. */
bool page_table_map(const buffer *owner, uint64_t offset, uint64_t size, uint64_t address);
void page_table_unmap(const buffer *owner, uint64_t address);
void page_table_unmap_all(const buffer *owner);
/* Shared virtual memory: the GPU sees the process's memory where it is. */
void page_table_share(uint64_t address, uint64_t size);
void *gpu_reach(uint64_t address);
void gpu_copy(uint64_t destination, uint64_t source, uint64_t size);
void gpu_fill(uint64_t destination, const void *pattern, uint64_t period, uint64_t size);

/* buffers.c */
/* NULL if the VRAM has no room. */
buffer *buffer_create(uint64_t address, uint64_t size, bool in_vram);
buffer *buffer_wrap(uint64_t address, uint64_t size, void *host);
void buffer_release(buffer *self);
uint64_t buffers_free_bytes(void);

/* blit_kernels.c */
/* False if it has to wait. */
bool blit_kernel_run(uint64_t kernel_object, uint64_t arguments);

typedef struct queue {
    char *ring;
    uint64_t size;
    _Atomic uint64_t *read, *write;
    /* Performs the next packet, or returns false if that has to wait. */
    bool (*step)(struct queue *self);
    uint32_t id;
    struct queue *next;
} queue;

/* aql.c and sdma.c */
bool aql_step(queue *self);
bool sdma_step(queue *self);

/* queues.c */
uint32_t queue_create(queue wanted);
void queue_destroy(uint32_t id);
/* Stand for every event, since the runtime looks at its signals again after any wake-up. */
void interrupt_raise(void);
void interrupt_await(void);

#endif
