/* The kernels with which HIP and HSA copy and fill. They are recognised, and never executed. */
#include "stand_in.h"

#include <dlfcn.h>
#include <hsa/hsa.h>
#include <string.h>

typedef struct kernel {
    uint64_t object;
    struct kernel *next;
    char name[];
} kernel;

/* The first arguments of each. */
typedef struct copy_arguments {
    uint64_t source, destination, size;
} copy_arguments;

typedef struct fill_arguments {
    uint64_t begin, pattern;
    uint32_t pattern_count, element_bytes;
    uint64_t end;
} fill_arguments;

/* HSA's own kernels copy in phases, and the last pair gives the end. */
typedef struct phase {
    uint64_t source, destination;
} phase;
enum { MISALIGNED_PHASES = 2, ALIGNED_PHASES = 4 };

static kernel *kernels;
static _Atomic bool fills_are_held;

void gpu_hold_fills(int held) { fills_are_held = held != 0; }

/* HIP asks HSA for each kernel's address, which is our chance to learn its name. */
EXPORT hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t executable_symbol,
                                                   hsa_executable_symbol_info_t attribute,
                                                   void *value) {
    void *hsa = dlopen("libhsa-runtime64.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!hsa) gpu_fault("an HSA runtime whose soname is not libhsa-runtime64.so.1");
    __typeof__(&hsa_executable_symbol_get_info) ask = (__typeof__(ask))dlsym(hsa, __func__);
    hsa_status_t status = ask(executable_symbol, attribute, value);
    if (status || attribute != HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT) return status;
    uint32_t length = 0;
    ask(executable_symbol, HSA_EXECUTABLE_SYMBOL_INFO_NAME_LENGTH, &length);
    kernel *added = allocated(sizeof *added + length + 1);
    ask(executable_symbol, HSA_EXECUTABLE_SYMBOL_INFO_NAME, added->name);
    added->object = *(uint64_t *)value;
    pthread_mutex_lock(&gpu_lock);
    added->next = kernels;
    kernels = added;
    pthread_mutex_unlock(&gpu_lock);
    return status;
}

static void copy_in_phases(const phase *first) {
    bool aligned = (first->source - first->destination) % sizeof(uint32_t) == 0;
    const phase *end = first + (aligned ? ALIGNED_PHASES : MISALIGNED_PHASES);
    uint64_t size = end->source - first->source;
    if (size != end->destination - first->destination) gpu_fault("an unknown kernel with no name");
    gpu_copy(first->destination, first->source, size);
}

bool blit_kernel_run(uint64_t kernel_object, uint64_t arguments) {
    const kernel *found = kernels;
    while (found && found->object != kernel_object) found = found->next;
    const char *name = found ? found->name : NULL;
    if (!name) {
        copy_in_phases(gpu_reach(arguments));
    } else if (strcmp(name, "__amd_rocclr_copyBuffer.kd") == 0) {
        const copy_arguments *copy = gpu_reach(arguments);
        gpu_copy(copy->destination, copy->source, copy->size);
    } else if (strcmp(name, "__amd_rocclr_fillBufferAligned.kd") == 0) {
        if (fills_are_held) return false;
        const fill_arguments *fill = gpu_reach(arguments);
        gpu_fill(fill->begin, gpu_reach(fill->pattern),
                 (uint64_t)fill->pattern_count * fill->element_bytes, fill->end - fill->begin);
    } else if (strcmp(name, "__amd_rocclr_initHeap.kd") != 0) { /* which only kernels need */
        gpu_fault("a kernel that it cannot run, %s", name);
    }
    return true;
}
