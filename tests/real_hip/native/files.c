/* Puts the stand-in behind the device nodes, and STAND_IN_TOPOLOGY in place of sysfs' folder. So a
 * real GPU in this machine is never opened. */
#include "stand_in.h"

#include <dlfcn.h>
#include <limits.h>
#include <linux/fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TOPOLOGY "/kfd/kfd/topology"
#define RENDER_NODES "/dev/dri/renderD"

static const char *redirect(const char *path, char moved[PATH_MAX]) {
    const char *found = strncmp(path, "/sys/", strlen("/sys/")) ? NULL : strstr(path, TOPOLOGY);
    if (!found) return path;
    const char *folder = secure_getenv("STAND_IN_TOPOLOGY");
    if (!folder) gpu_fault("no STAND_IN_TOPOLOGY");
    (void)snprintf(moved, PATH_MAX, "%s%s", folder, found + strlen(TOPOLOGY));
    return moved;
}

/* On x86-64, a variadic argument arrives as any other does. */
EXPORT int open(const char *path, int flags, unsigned mode) {
    if (strcmp(path, "/dev/kfd") == 0 || strncmp(path, RENDER_NODES, strlen(RENDER_NODES)) == 0)
        return card_open();
    char moved[PATH_MAX];
    return (int)syscall(SYS_openat, AT_FDCWD, redirect(path, moved), flags, mode);
}

EXPORT FILE *fopen(const char *filename, const char *modes) {
    char moved[PATH_MAX];
    __typeof__(&fopen) real = (__typeof__(real))dlsym(RTLD_NEXT, "fopen");
    return real(redirect(filename, moved), modes);
}

EXPORT void *opendir(const char *path) {
    char moved[PATH_MAX];
    __typeof__(&opendir) real = (__typeof__(real))dlsym(RTLD_NEXT, "opendir");
    return real(redirect(path, moved));
}

/* The names that large-file and fortified builds call. */
#define ALIAS(name, of) EXPORT __typeof__(of) also_##name __asm__(#name) __attribute__((alias(#of)))
ALIAS(open64, open);
ALIAS(__open_2, open);
ALIAS(__open64_2, open);
ALIAS(fopen64, fopen);
