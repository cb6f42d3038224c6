/* How much RAM there is for this process: the machine's, within every control group above it. */
#define _GNU_SOURCE
#include <unistd.h>

#include "base/linux/kernel_files.h"
#include "base/os.h"
#include "base/status.h"

#define GROUP_BYTES 1024
#define PATH_BYTES (GROUP_BYTES + 64)

typedef struct hierarchy {
    const char *root, *controllers, *limits[2], *usage, *cache[2];
} hierarchy;

static const hierarchy VERSIONS[] = {
    {"/sys/fs/cgroup",
     "::",
     {"memory.max", "memory.high"},
     "memory.current",
     {"inactive_file ", "active_file "}},
    {"/sys/fs/cgroup/memory",
     ":memory:",
     {"memory.limit_in_bytes", NULL},
     "memory.usage_in_bytes",
     {"total_inactive_file ", "total_active_file "}},
};

/* Empty for the root, and if it is not known. */
static void find_group(const hierarchy *version, char group[GROUP_BYTES]) {
    group[0] = 0;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return;
    char line[GROUP_BYTES];
    size_t length = strlen(version->controllers);
    while (fgets(line, sizeof line, file)) {
        const char *colon = strchr(line, ':');
        if (!colon || strncmp(colon, version->controllers, length) != 0) continue;
        const char *path = colon + length;
        (void)snprintf(group, GROUP_BYTES, "%.*s", (int)strcspn(path, "\n"), path);
        break;
    }
    (void)fclose(file);
}

static uint64_t figure(const hierarchy *version, const char *group, const char *name,
                       const char *label) {
    char path[PATH_BYTES];
    (void)snprintf(path, sizeof path, "%s%s/%s", version->root, group, name);
    return kernel_number(path, label);
}

static void apply_group(const hierarchy *version, const char *group, uint64_t machine_bytes,
                        os_ram *found) {
    uint64_t limit = machine_bytes;
    for (int i = 0; i < 2 && version->limits[i]; i++) {
        uint64_t value = figure(version, group, version->limits[i], "");
        if (value) limit = least(limit, value);
    }
    if (limit == machine_bytes) return;
    /* The page cache counts as used, but gives way. */
    uint64_t used = figure(version, group, version->usage, "");
    for (int i = 0; i < 2; i++)
        used -= least(used, figure(version, group, "memory.stat", version->cache[i]));
    found->total_bytes = least(found->total_bytes, limit);
    found->available_bytes = least(found->available_bytes, limit - least(limit, used));
}

os_ram os_measure_ram(void) {
    uint64_t machine_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * os_page_bytes();
    uint64_t available = kernel_number("/proc/meminfo", "MemAvailable:") * 1024;
    if (!available) available = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * os_page_bytes();
    os_ram found = {machine_bytes, least(available, machine_bytes), 0};
    for (const hierarchy *version = VERSIONS; version < VERSIONS + 2; version++) {
        char group[GROUP_BYTES];
        find_group(version, group);
        /* In a container the root is our own group, whatever the path says. */
        for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
            *end = 0;
            apply_group(version, group, machine_bytes, &found);
        }
    }
    found.cacheable_bytes = found.available_bytes;
    return found;
}
