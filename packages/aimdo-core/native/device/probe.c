#include "device/probe.h"

#include "base/status.h"

#define PATTERN 0x0123456789ABCDEFULL
/* Fresh mappings may lose writes for a while, which is `settle_ns`'s concern and not ours. */
#define FIRST_WAIT_NS 1000000U
#define LONGEST_WAIT_NS 600000000U

static int write_and_read(uint64_t address, void *stream) {
    /* Static, since a copy that we fail to wait for may land later. Devices open one at a time. */
    static const uint64_t written = PATTERN;
    static uint64_t read;
    read = 0;
    for (uint64_t wait_ns = FIRST_WAIT_NS; wait_ns < LONGEST_WAIT_NS; wait_ns *= 2) {
        int code;
        int waited;
        RETRY(code, driver.upload(address, &written, sizeof written, stream));
        if (code == DRIVER_OK) RETRY(code, driver.download(&read, address, sizeof read, stream));
        RETRY(waited, driver.wait_for_stream(stream));
        if (code || waited) return code ? code : waited;
        if (read == written) return DRIVER_OK;
        os_sleep_ns(wait_ns);
    }
    return DRIVER_UNKNOWN_ERROR;
}

static int try_page(const driver_device *device, uint64_t address, void *stream) {
    uint64_t size = device->granularity_bytes;
    uint64_t handle = 0;
    int undone;
    int code = driver.create_page(device, size, &handle);
    if (code != DRIVER_OK) return code == DRIVER_OUT_OF_MEMORY ? DRIVER_OK : code;
    code = driver.map_page(address, size, handle);
    if (code == DRIVER_OK) {
        code = driver.enable_page(device, address, size);
        if (code == DRIVER_OK) code = write_and_read(address, stream);
        RETRY(undone, driver.unmap_page(address, size));
    }
    RETRY(undone, driver.release_page(handle));
    return code;
}

bool probe_virtual_memory(const driver_device *device, void *stream) {
    uint64_t address = 0;
    int code;
    int undone;
    RETRY(code, driver.reserve(device->granularity_bytes, &address));
    if (code != DRIVER_OK) return false;
    RETRY(code, try_page(device, address, stream));
    RETRY(undone, driver.unreserve(address, device->granularity_bytes));
    return code == DRIVER_OK;
}
