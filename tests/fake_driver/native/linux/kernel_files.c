/* Preloaded, so that files under FAKE_DRIVER_ROOT replace those of /proc and /sys. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../fake_driver.h"

#define VRAM_USED "/sys/bus/pci/devices/0000:c3:00.0/mem_info_vram_used"

static uint64_t (*used_bytes)(void);

/* From now on, amdgpu's figure for the memory in use comes from that fake driver. */
EXPORT void fake_attach_sysfs(void *library) {
    used_bytes = (uint64_t (*)(void))dlsym(library, "fake_used_bytes");
}

static FILE *open_vram_used(void) {
    static _Thread_local char text[32];
    int length = snprintf(text, sizeof text, "%llu\n", (unsigned long long)used_bytes());
    return fmemopen(text, (size_t)length, "r");
}

EXPORT FILE *fopen(const char *path, const char *mode) {
    if (used_bytes && strcmp(path, VRAM_USED) == 0) return open_vram_used();
    FILE *(*real)(const char *, const char *) =
        (FILE * (*)(const char *, const char *)) dlsym(RTLD_NEXT, "fopen");
    const char *root = secure_getenv("FAKE_DRIVER_ROOT");
    char moved[4096];
    (void)snprintf(moved, sizeof moved, "%s%s", root ? root : "", path);
    FILE *file = path[0] == '/' ? real(moved, mode) : NULL;
    return file ? file : real(path, mode);
}
