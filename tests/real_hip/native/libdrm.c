/* The part of libdrm through which the HSA runtime maps virtual memory. */
#include "stand_in.h"

#include <amdgpu.h>
#include <amdgpu_drm.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>
#include <xf86drm.h>

EXPORT int drmOpenRender(int minor) { return minor == RENDER_MINOR ? card_open() : -ENODEV; }

EXPORT int amdgpu_device_initialize(int fd, uint32_t *major_version, uint32_t *minor_version,
                                    amdgpu_device_handle *device_handle) {
    *major_version = 3;
    *minor_version = 57;
    *device_handle = (amdgpu_device_handle)&gpu;
    return card_is_behind(fd) ? 0 : -ENODEV;
}

EXPORT int amdgpu_device_deinitialize(amdgpu_device_handle device_handle) {
    (void)device_handle;
    return 0;
}

EXPORT int amdgpu_device_get_fd(amdgpu_device_handle device_handle) {
    (void)device_handle;
    return gpu.file;
}

EXPORT const char *amdgpu_get_marketing_name(amdgpu_device_handle dev) {
    (void)dev;
    return "Stand-in Radeon";
}

EXPORT int amdgpu_query_gpu_info(amdgpu_device_handle dev, struct amdgpu_gpu_info *info) {
    (void)dev;
    *info = (struct amdgpu_gpu_info){.family_id = AMDGPU_FAMILY_GC_11_0_0,
                                     .gpu_counter_freq = 1000000U / NS_PER_TICK};
    return 0;
}

EXPORT int amdgpu_query_info(amdgpu_device_handle dev, unsigned info_id, unsigned size,
                             void *value) {
    (void)dev;
    (void)info_id;
    memset(value, 0, size);
    return 0;
}

EXPORT int amdgpu_bo_import(amdgpu_device_handle dev, enum amdgpu_bo_handle_type type,
                            uint32_t shared_handle, struct amdgpu_bo_import_result *output) {
    (void)dev;
    uint64_t handle = 0;
    if (type != amdgpu_bo_handle_type_dma_buf_fd ||
        pread((int)shared_handle, &handle, sizeof handle, 0) != sizeof handle)
        return -EINVAL;
    buffer *imported = (buffer *)handle;
    pthread_mutex_lock(&gpu_lock);
    imported->references++;
    pthread_mutex_unlock(&gpu_lock);
    *output = (struct amdgpu_bo_import_result){imported, imported->size};
    return 0;
}

EXPORT int amdgpu_bo_free(amdgpu_bo_handle buf_handle) {
    pthread_mutex_lock(&gpu_lock);
    buffer_release(buf_handle);
    pthread_mutex_unlock(&gpu_lock);
    return 0;
}

/* The runtime asks for this handle only to learn where the CPU can map the buffer. */
EXPORT int amdgpu_bo_export(amdgpu_bo_handle buf_handle, enum amdgpu_bo_handle_type type,
                            uint32_t *shared_handle) {
    *shared_handle = (uint32_t)(buf_handle->offset / PAGE_BYTES);
    return type == amdgpu_bo_handle_type_kms ? 0 : -EINVAL;
}

EXPORT int drmCommandWriteRead(int fd, unsigned long drmCommandIndex, void *data,
                               unsigned long size) {
    union drm_amdgpu_gem_mmap *request = data;
    if (!card_is_behind(fd) || drmCommandIndex != DRM_AMDGPU_GEM_MMAP || size != sizeof *request)
        return -EINVAL;
    request->out.addr_ptr = (uint64_t)request->in.handle * PAGE_BYTES;
    return 0;
}

EXPORT int amdgpu_bo_va_op(amdgpu_bo_handle bo, uint64_t offset, uint64_t size, uint64_t addr,
                           uint64_t flags, uint32_t ops) {
    (void)flags;
    bool done = offset + size <= bo->size;
    pthread_mutex_lock(&gpu_lock);
    if (ops == AMDGPU_VA_OP_MAP)
        done = done && page_table_map(bo, offset, size, addr);
    else
        page_table_unmap(bo, addr);
    pthread_mutex_unlock(&gpu_lock);
    return done ? 0 : -EINVAL;
}

EXPORT int amdgpu_bo_va_op_raw(amdgpu_device_handle dev, amdgpu_bo_handle bo, uint64_t offset,
                               uint64_t size, uint64_t addr, uint64_t flags, uint32_t ops) {
    (void)dev;
    return amdgpu_bo_va_op(bo, offset, size, addr, flags, ops);
}
