/* What HIP does not tell on Linux: the desktop's memory, the files that pages hold open, and how
 * its pool grows. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "../hip_api.h"
#include "device/device.h"

/* The smallest page, and half the size of a large model's, which leaves some to spare. */
#define LEAST_BYTES_PER_FILE (2U << 20U)
#define USUAL_BYTES_PER_FILE (16U << 20U)
#define OTHER_FILES 256U
/* From ROCm 7.0, the stream-ordered pool maps chunks of this size. When there is no room for one,
 * it corrupts its own lists, and a later call crashes. */
#define POOL_CHUNK_BYTES (32U << 20U)
/* The kernel goes on counting freed memory for a while. This bound is a guess: two polls. */
#define LAG_NS 500000000U

/* HIP's free memory leaves out graphics clients. They are what the kernel counts on top. */
typedef struct desktop {
    uint64_t card_bytes; /* 0 if the kernel is not asked */
    uint64_t accepted_bytes;
    uint64_t pending_bytes, pending_since_ns; /* the least that it has seemed to be, if more */
    uint64_t reported_bytes, read_at_ns;      /* HIP's last figure */
} desktop;

static desktop desktops[MAX_DEVICES];

/* In HIP 7.14 each page holds a file open, and the usual limit is 1,024. */
static void allow_a_file_per_page(driver_device *device) {
    if (hip.version < HIP_RELEASE(7, 14) || hip.version >= HIP_RELEASE(7, 15)) return;
    uint64_t total = device->total_bytes;
    uint64_t needed = OTHER_FILES + (total / USUAL_BYTES_PER_FILE);
    if (os_allow_more_files(total / LEAST_BYTES_PER_FILE) < needed)
        device->defect = AIMDO_NOTICE_FEW_OPEN_FILES;
}

static bool pool_maps_chunks(void) {
    /* HIP's own switch for its older pool. */
    const char *setting = secure_getenv("DEBUG_HIP_MEM_POOL_VMHEAP");
    return hip.version >= HIP_RELEASE(7, 0) && !(setting && strcmp(setting, "0") == 0);
}

void hip_survey_machine(driver_device *device) {
    os_adapter adapter;
    os_adapter_find(&device->id, &adapter);
    /* Under WSL, one pool of twice the VRAM serves both. */
    device->shares_addresses = adapter.is_paged;
    /* amdgpu serves an APU from system RAM if that is the larger. */
    device->skips_small_carve_out = true;
    allow_a_file_per_page(device);
    if (pool_maps_chunks()) device->pool_chunk_bytes = POOL_CHUNK_BYTES;
    if (device->integrated || !adapter.dedicated_bytes) return;
    desktops[device->ordinal] =
        (desktop){.card_bytes = adapter.dedicated_bytes, .reported_bytes = UINT64_MAX};
    device->free_source = "hipMemGetInfo and sysfs";
}

/* A free makes the desktop seem to grow by as much, and evicting for that would feed on itself. So
 * growth is accepted once it has lasted, or if nothing can have been freed lately. */
static void weigh(desktop *self, uint64_t seen_bytes, uint64_t reported_bytes) {
    uint64_t now = os_now_ns();
    bool at_rest = now - self->read_at_ns >= LAG_NS && reported_bytes <= self->reported_bytes;
    self->reported_bytes = reported_bytes;
    self->read_at_ns = now;
    if (!self->pending_since_ns)
        self->pending_since_ns = now;
    else
        seen_bytes = least(seen_bytes, self->pending_bytes);
    self->pending_bytes = seen_bytes;
    if (seen_bytes > self->accepted_bytes && !at_rest && now - self->pending_since_ns < LAG_NS)
        return;
    self->accepted_bytes = seen_bytes;
    self->pending_since_ns = 0;
}

uint64_t hip_truly_free_bytes(const driver_device *device, uint64_t reported_bytes) {
    desktop *self = &desktops[device->ordinal];
    uint64_t used = 0;
    if (self->card_bytes && os_adapter_usage(&device->id, &used)) {
        uint64_t unused = self->card_bytes - least(used, self->card_bytes);
        weigh(self, reported_bytes - least(unused, reported_bytes), reported_bytes);
    }
    return reported_bytes - least(self->accepted_bytes, reported_bytes);
}
