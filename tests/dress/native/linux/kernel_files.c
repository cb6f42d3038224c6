/* Preloaded, to serve files of /proc and /sys from the folder in DRESS_ROOT where it has them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "../dress.h"

EXPORT FILE *fopen(const char *path, const char *mode) {
    FILE *(*real)(const char *, const char *) =
        (FILE * (*)(const char *, const char *)) dlsym(RTLD_NEXT, "fopen");
    const char *root = secure_getenv("DRESS_ROOT");
    char moved[4096];
    (void)snprintf(moved, sizeof moved, "%s%s", root ? root : "", path);
    FILE *file = path[0] == '/' ? real(moved, mode) : NULL;
    return file ? file : real(path, mode);
}
