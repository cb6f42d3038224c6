/* Reads the short text files of /proc and /sys. */
#ifndef AIMDO_KERNEL_FILES_H
#define AIMDO_KERNEL_FILES_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KERNEL_LINE_BYTES 128

/* Finds the first line that starts with `label`. */
static inline bool kernel_line(const char *path, const char *label, char line[KERNEL_LINE_BYTES]) {
    FILE *file = fopen(path, "re");
    if (!file) return false;
    bool found = false;
    while (!found && fgets(line, KERNEL_LINE_BYTES, file))
        found = strncmp(line, label, strlen(label)) == 0;
    (void)fclose(file);
    return found;
}

/* The number after `label`, or 0. */
static inline uint64_t kernel_number(const char *path, const char *label) {
    char line[KERNEL_LINE_BYTES];
    return kernel_line(path, label, line) ? strtoull(line + strlen(label), NULL, 10) : 0;
}

#endif
