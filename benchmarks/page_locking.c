/* Preloaded into a worker, it makes NVIDIA's Linux driver page-lock as others do. Read-only
 * mappings cannot be locked, as on Windows. If MOST_LOCKED_BYTES is defined, aimdo and torch
 * together can lock only that much, as under WSL. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifndef MOST_LOCKED_BYTES
#define MOST_LOCKED_BYTES SIZE_MAX
#endif

enum { OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801, READ_ONLY = 8, READ_ONLY_SUPPORTED = 113 };
enum { MAX_SPANS = 1 << 14 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    void *address;
    size_t size;
} spans[MAX_SPANS];
static size_t span_count, locked_bytes;

static void *(*real_dlsym(void))(void *, const char *) {
    return (void *(*)(void *, const char *))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
}

static void *in_driver(const char *name) {
    return real_dlsym()(dlopen("libcuda.so.1", RTLD_NOW), name);
}

static int release(const char *name, void *address) {
    int code = ((int (*)(void *))in_driver(name))(address);
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < span_count && !code; i++) {
        if (spans[i].address != address) continue;
        locked_bytes -= spans[i].size;
        spans[i] = spans[--span_count];
        break;
    }
    pthread_mutex_unlock(&lock);
    return code;
}

/* As the CUDA runtime does for a new thread, such as the one on which a DataLoader pins. */
static void have_context(void) {
    void *context = NULL;
    ((int (*)(void **))in_driver("cuCtxGetCurrent"))(&context);
    if (context) return;
    ((int (*)(void **, int))in_driver("cuDevicePrimaryCtxRetain"))(&context, 0);
    ((int (*)(void *))in_driver("cuCtxSetCurrent"))(context);
}

/* `address` holds the span's once the call has been made with `first`. */
static int take(const char *name, void *first, void *const *address, size_t size, unsigned flags) {
    pthread_mutex_lock(&lock);
    bool fits = span_count < MAX_SPANS && size <= MOST_LOCKED_BYTES - locked_bytes;
    int (*call)(void *, size_t, unsigned) = (int (*)(void *, size_t, unsigned))in_driver(name);
    int code = fits ? call(first, size, flags) : OUT_OF_MEMORY;
    if (!code) {
        spans[span_count].address = *address;
        spans[span_count++].size = size;
        locked_bytes += size;
    }
    pthread_mutex_unlock(&lock);
    return code;
}

static int lock_host(void *address, size_t size, unsigned flags) {
    if (flags & READ_ONLY) return NOT_SUPPORTED;
    return take("cuMemHostRegister_v2", address, &address, size, flags);
}

static int unlock_host(void *address) { return release("cuMemHostUnregister", address); }

static int get_attribute(int *value, int name, int device) {
    int code = ((int (*)(int *, int, int))in_driver("cuDeviceGetAttribute"))(value, name, device);
    if (name == READ_ONLY_SUPPORTED) *value = 0;
    return code;
}

/* torch imports these two by name. They take the driver's own arguments, and give its codes. */
/* NOLINTBEGIN(misc-use-internal-linkage): the dynamic linker finds them */
int cudaHostAlloc(void **address, size_t size, unsigned flags) {
    have_context();
    return take("cuMemHostAlloc", (void *)address, address, size, flags);
}

int cudaFreeHost(void *address) { return release("cuMemFreeHost", address); }
/* NOLINTEND(misc-use-internal-linkage) */

/* aimdo looks the driver's functions up. The tail call keeps RTLD_NEXT relative to the caller. */
void *dlsym(void *library, const char *name) {
    if (!strcmp(name, "cuMemHostRegister_v2")) return (void *)lock_host;
    if (!strcmp(name, "cuMemHostUnregister")) return (void *)unlock_host;
    if (!strcmp(name, "cuMemHostAlloc")) return (void *)cudaHostAlloc;
    if (!strcmp(name, "cuMemFreeHost")) return (void *)cudaFreeHost;
    if (!strcmp(name, "cuDeviceGetAttribute")) return (void *)get_attribute;
    return real_dlsym()(library, name);
}
