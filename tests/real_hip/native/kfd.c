/* The requests that the HSA runtime makes of /dev/kfd. Each returns 0 or an errno. */
#include "stand_in.h"

#include <errno.h>
#include <linux/kfd_ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The runtime offers virtual memory with this version of the interface, and not with 1.14. */
#define MINOR_VERSION 17
#define DOORBELLS_OFFSET 8192U
#define DOORBELL_COUNT 512U
#define AVAILABLE_STEP_BYTES (2U << 20U)
/* From Linux 5.14. */
enum { POPULATE_READ = 22, POPULATE_WRITE = 23 };

static int get_version(struct kfd_ioctl_get_version_args *request) {
    *request = (struct kfd_ioctl_get_version_args){1, MINOR_VERSION};
    return 0;
}

static int get_clocks(struct kfd_ioctl_get_clock_counters_args *request) {
    request->cpu_clock_counter = request->system_clock_counter = now_ns();
    request->gpu_clock_counter = request->cpu_clock_counter / NS_PER_TICK;
    request->system_clock_freq = 1000000000U;
    return 0;
}

static int get_apertures(struct kfd_ioctl_get_process_apertures_new_args *request) {
    struct kfd_process_device_apertures *apertures =
        (void *)request->kfd_process_device_apertures_ptr;
    if (apertures)
        *apertures = (struct kfd_process_device_apertures){
            .lds_base = 1ULL << 48U,
            .lds_limit = (1ULL << 48U) + UINT32_MAX,
            .scratch_base = 2ULL << 48U,
            .scratch_limit = (2ULL << 48U) + UINT32_MAX,
            .gpuvm_base = 1U << 16U,
            .gpuvm_limit = (1ULL << 47U) - 1,
            .gpu_id = GPU_ID,
        };
    request->num_of_nodes = 1;
    return 0;
}

static int create_queue(struct kfd_ioctl_create_queue_args *request) {
    request->queue_id = queue_create((queue){
        .ring = (char *)request->ring_base_address,
        .size = request->ring_size,
        .read = (_Atomic uint64_t *)request->read_pointer_address,
        .write = (_Atomic uint64_t *)request->write_pointer_address,
        .step = request->queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL ? aql_step : sdma_step,
    });
    request->doorbell_offset =
        DOORBELLS_OFFSET + (request->queue_id % DOORBELL_COUNT * sizeof(uint64_t));
    return 0;
}

static int create_event(struct kfd_ioctl_create_event_args *request) {
    static uint32_t count;
    request->event_id = request->event_slot_index = request->event_trigger_data =
        ++count % KFD_SIGNAL_EVENT_LIMIT;
    return 0;
}

static int wait_for_events(struct kfd_ioctl_wait_events_args *request) {
    interrupt_await();
    request->wait_result = KFD_IOC_WAIT_RESULT_COMPLETE;
    return 0;
}

static int allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *request) {
    if (request->flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR) {
        void *host = (void *)request->mmap_offset;
        bool writable = request->flags & KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE;
        if (madvise(host, request->size, writable ? POPULATE_WRITE : POPULATE_READ)) return EFAULT;
        request->handle = (uintptr_t)buffer_wrap(request->va_addr, request->size, host);
        return 0;
    }
    const buffer *created = buffer_create(request->va_addr, request->size,
                                          request->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM);
    if (!created) return ENOMEM;
    request->handle = (uintptr_t)created;
    request->mmap_offset = created->offset;
    return 0;
}

static int free_memory(const struct kfd_ioctl_free_memory_of_gpu_args *request) {
    buffer *freed = (buffer *)request->handle;
    page_table_unmap(freed, freed->address);
    buffer_release(freed);
    return 0;
}

static int map(struct kfd_ioctl_map_memory_to_gpu_args *request) {
    const buffer *mapped = (buffer *)request->handle;
    page_table_unmap(mapped, mapped->address);
    if (!page_table_map(mapped, 0, mapped->size, mapped->address)) return EINVAL;
    request->n_success = request->n_devices;
    return 0;
}

static int unmap(struct kfd_ioctl_unmap_memory_from_gpu_args *request) {
    const buffer *mapped = (buffer *)request->handle;
    page_table_unmap(mapped, mapped->address);
    request->n_success = request->n_devices;
    return 0;
}

static int share(const struct kfd_ioctl_svm_args *request) {
    for (uint32_t i = 0; request->op == KFD_IOCTL_SVM_OP_SET_ATTR && i < request->nattr; i++) {
        uint32_t type = request->attrs[i].type;
        if (type != KFD_IOCTL_SVM_ATTR_ACCESS && type != KFD_IOCTL_SVM_ATTR_ACCESS_IN_PLACE)
            continue;
        if (madvise((void *)request->start_addr, request->size, POPULATE_READ)) return EFAULT;
        page_table_share(request->start_addr, request->size);
    }
    return 0;
}

static int get_available(struct kfd_ioctl_get_available_memory_args *request) {
    request->available = buffers_free_bytes() / AVAILABLE_STEP_BYTES * AVAILABLE_STEP_BYTES;
    return 0;
}

/* A file that holds the buffer's address, for amdgpu_bo_import. */
static int export_buffer(struct kfd_ioctl_export_dmabuf_args *request) {
    int file = file_in_ram("dmabuf");
    request->dmabuf_fd = (uint32_t)file;
    return file < 0 || pwrite(file, &request->handle, sizeof request->handle, 0) < 0 ? errno : 0;
}

/* By number alone, since the arguments grow from one version to the next. */
#define REQUEST(name) _IOC_NR(AMDKFD_IOC_##name)

static int serve(unsigned number, void *request) {
    switch (number) {
    case REQUEST(GET_VERSION):
        return get_version(request);
    case REQUEST(GET_CLOCK_COUNTERS):
        return get_clocks(request);
    case REQUEST(GET_PROCESS_APERTURES_NEW):
        return get_apertures(request);
    case REQUEST(CREATE_QUEUE):
        return create_queue(request);
    case REQUEST(DESTROY_QUEUE):
        queue_destroy(((struct kfd_ioctl_destroy_queue_args *)request)->queue_id);
        return 0;
    case REQUEST(CREATE_EVENT):
        return create_event(request);
    case REQUEST(SET_EVENT):
        interrupt_raise();
        return 0;
    case REQUEST(WAIT_EVENTS):
        return wait_for_events(request);
    case REQUEST(ALLOC_MEMORY_OF_GPU):
        return allocate(request);
    case REQUEST(FREE_MEMORY_OF_GPU):
        return free_memory(request);
    case REQUEST(MAP_MEMORY_TO_GPU):
        return map(request);
    case REQUEST(UNMAP_MEMORY_FROM_GPU):
        return unmap(request);
    case REQUEST(SVM):
        return share(request);
    case REQUEST(SET_XNACK_MODE):
        ((struct kfd_ioctl_set_xnack_mode_args *)request)->xnack_enabled = 0;
        return 0;
    case REQUEST(AVAILABLE_MEMORY):
        return get_available(request);
    case REQUEST(EXPORT_DMABUF):
        return export_buffer(request);
    case REQUEST(ACQUIRE_VM):
    case REQUEST(DESTROY_EVENT):
    case REQUEST(GET_TILE_CONFIG):
    case REQUEST(RESET_EVENT):
    case REQUEST(RUNTIME_ENABLE):
    case REQUEST(SET_CU_MASK):
    case REQUEST(SET_MEMORY_POLICY):
    case REQUEST(SET_SCRATCH_BACKING_VA):
    case REQUEST(SET_TRAP_HANDLER):
    case REQUEST(UPDATE_QUEUE):
        return 0;
    default: /* as an older kernel answers */
        return EINVAL;
    }
}

EXPORT int ioctl(int file, unsigned long code, void *request) {
    if (_IOC_TYPE(code) != AMDKFD_IOCTL_BASE || !card_is_behind(file))
        return (int)syscall(SYS_ioctl, file, code, request);
    pthread_mutex_lock(&gpu_lock);
    int error = serve(_IOC_NR(code), request);
    pthread_mutex_unlock(&gpu_lock);
    if (error) errno = error;
    return error ? -1 : 0;
}
