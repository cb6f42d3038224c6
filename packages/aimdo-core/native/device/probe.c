#include "device/probe.h"

#include "base/status.h"

/* Fresh mappings may lose writes for a while, which is `settle_ns`'s concern and not ours. */
#define FIRST_WAIT_NS 1000000U
#define LONGEST_WAIT_NS 600000000U

/* Static, since a copy that we fail to wait for may land later. Devices open one at a time. */
static const uint64_t FIRST_PATTERN = 0x0123456789ABCDEFULL;
static const uint64_t SECOND_PATTERN = 0xFEDCBA9876543210ULL;
static uint64_t found;

static int read_back(uint64_t address, void *stream) {
    int code;
    int waited;
    found = 0;
    RETRY(code, driver.download(&found, address, sizeof found, stream));
    RETRY(waited, driver.wait_for_stream(stream));
    return code ? code : waited;
}

static int write_and_read(uint64_t address, const uint64_t *pattern, void *stream) {
    for (uint64_t wait_ns = FIRST_WAIT_NS; wait_ns < LONGEST_WAIT_NS; wait_ns *= 2) {
        int code;
        RETRY(code, driver.upload(address, pattern, sizeof *pattern, stream));
        if (code == DRIVER_OK) code = read_back(address, stream);
        if (code != DRIVER_OK || found == *pattern) return code;
        os_sleep_ns(wait_ns);
    }
    return DRIVER_UNKNOWN_ERROR;
}

/* What to do with a page while it is mapped. */
typedef int (*trial)(const driver_device *device, uint64_t address, void *stream);

static int try_page(const driver_device *device, uint64_t address, void *stream, trial use) {
    uint64_t size = device->granularity_bytes;
    uint64_t handle = 0;
    int undone;
    int code = driver.create_page(device, size, &handle);
    if (code != DRIVER_OK) return code == DRIVER_OUT_OF_MEMORY ? DRIVER_OK : code;
    code = driver.map_page(address, size, handle);
    if (code == DRIVER_OK) {
        code = driver.enable_page(device, address, size);
        if (code == DRIVER_OK) code = use(device, address, stream);
        RETRY(undone, driver.unmap_page(address, size));
    }
    RETRY(undone, driver.release_page(handle));
    return code;
}

static int use_second(const driver_device *device, uint64_t address, void *stream) {
    (void)device;
    return write_and_read(address, &SECOND_PATTERN, stream);
}

static int check_first(uint64_t address, void *stream) {
    int code = read_back(address, stream);
    return code != DRIVER_OK || found == FIRST_PATTERN ? code : DRIVER_UNKNOWN_ERROR;
}

/* HIP on Windows has given two pages the same memory, and has unmapped one for the other. */
static int use_first(const driver_device *device, uint64_t address, void *stream) {
    int code = write_and_read(address, &FIRST_PATTERN, stream);
    if (code == DRIVER_OK)
        code = try_page(device, address + device->granularity_bytes, stream, use_second);
    if (code == DRIVER_OK) code = check_first(address, stream);
    return code;
}

bool probe_virtual_memory(const driver_device *device, void *stream) {
    uint64_t size = 2 * device->granularity_bytes;
    uint64_t address = 0;
    int code;
    int undone;
    RETRY(code, driver.reserve(size, &address));
    if (code != DRIVER_OK) return false;
    RETRY(code, try_page(device, address, stream, use_first));
    RETRY(undone, driver.unreserve(address, size));
    return code == DRIVER_OK;
}
