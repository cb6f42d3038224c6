#include "dress.h"

dress_state dress;

int dress_violation(void) {
    os_lock(&sim_lock);
    return sim_end(sim_violation());
}

aimdo_sim_info dress_describe(void) {
    aimdo_sim_info info;
    aimdo_sim_describe(&info);
    return info;
}

uint64_t dress_free_bytes(void) {
    aimdo_sim_info info = dress_describe();
    return info.capacity_bytes - info.used_bytes;
}

uint64_t dress_used_bytes(void) {
    return dress_describe().used_bytes + dress.desktop_bytes + dress.lagging_bytes;
}

void dress_count_own(int64_t bytes) {
    if (bytes < 0 && dress.usage_lags) dress.lagging_bytes -= (uint64_t)bytes;
    uint64_t own = dress.own_bytes += (uint64_t)bytes;
    uint64_t budget = dress.budget_bytes;
    if (bytes > 0 && budget && own > budget + dress.peak_spilled_bytes)
        dress.peak_spilled_bytes = own - budget;
}

int dress_allocate(uint64_t size) {
    int code = sim_begin("create_page");
    if (code) return code;
    sim_end(DRIVER_OK);
    code = aimdo_sim_allocate_unseen(size);
    if (code == DRIVER_OK) dress_count_own((int64_t)size);
    return code;
}

void dress_free(uint64_t size) {
    dress_count_own(-(int64_t)size);
    aimdo_sim_free(size);
}

int dress_allocate_pooled(uint64_t size) {
    uint64_t idle = dress.pool_reserved_bytes - dress.pool_used_bytes;
    uint64_t growth = size > idle ? size - idle : 0;
    int code = dress_allocate(growth);
    if (code != DRIVER_OK) return code;
    dress.pool_reserved_bytes += growth;
    dress.pool_used_bytes += size;
    return DRIVER_OK;
}

int dress_free_address(uint64_t address, bool pooled) {
    uint64_t size = sim_size_of_token(address);
    if (pooled)
        dress.pool_used_bytes -= size;
    else
        dress_free(size);
    return size ? DRIVER_OK : dress_violation();
}

int dress_allocate_real(uint64_t size, uint64_t *address) {
    int code = sim_allocate(size, address);
    if (code == DRIVER_OK) dress_count_own((int64_t)size);
    return code;
}

int dress_free_real(uint64_t address) {
    uint64_t size = 0;
    int code = sim_free(address, &size);
    dress_count_own(-(int64_t)size);
    return code;
}

int dress_create_page(uint64_t size, uint64_t *handle) {
    int code = sim_create_page(&(driver_device){.granularity_bytes = SIM_PAGE_BYTES}, size, handle);
    if (code == DRIVER_OK) dress_count_own((int64_t)size);
    return code;
}

/* The simulator's handle is the page's size. */
int dress_release_page(uint64_t handle) {
    int code = sim_release_page(handle);
    if (code == DRIVER_OK) dress_count_own(-(int64_t)handle);
    return code;
}
