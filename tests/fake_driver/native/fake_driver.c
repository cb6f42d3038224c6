#include "fake_driver.h"

fake_state fake_driver;

int fake_violation(void) {
    os_lock(&sim_lock);
    return sim_end(sim_violation());
}

aimdo_sim_info fake_describe(void) {
    aimdo_sim_info info;
    aimdo_sim_describe(&info);
    return info;
}

uint64_t fake_free_bytes(void) {
    aimdo_sim_info info = fake_describe();
    return info.capacity_bytes - info.used_bytes;
}

uint64_t fake_used_bytes(void) {
    return fake_describe().used_bytes + fake_driver.desktop_bytes + fake_driver.lagging_bytes;
}

os_budget fake_shared_budget(void) {
    aimdo_sim_info info = fake_describe();
    if (fake_driver.integrated) return (os_budget){0}; /* all of its memory is local */
    return (os_budget){info.lock_limit_bytes ? info.lock_limit_bytes : 64 * GIB,
                       info.locked_host_bytes};
}

void fake_count_own(int64_t bytes) {
    if (bytes < 0 && fake_driver.usage_lags) fake_driver.lagging_bytes -= (uint64_t)bytes;
    uint64_t own = fake_driver.own_bytes += (uint64_t)bytes;
    uint64_t budget = fake_driver.budget_bytes;
    if (bytes > 0 && budget && own > budget + fake_driver.peak_spilled_bytes)
        fake_driver.peak_spilled_bytes = own - budget;
}

int fake_allocate(uint64_t size) {
    int code = sim_begin("create_page");
    if (code) return code;
    sim_end(DRIVER_OK);
    code = aimdo_sim_allocate_unseen(size);
    if (code == DRIVER_OK) fake_count_own((int64_t)size);
    return code;
}

void fake_free(uint64_t size) {
    fake_count_own(-(int64_t)size);
    aimdo_sim_free(size);
}

int fake_allocate_pooled(uint64_t size) {
    uint64_t idle = fake_driver.pool_reserved_bytes - fake_driver.pool_used_bytes;
    uint64_t growth = size > idle ? size - idle : 0;
    int code = fake_allocate(growth);
    if (code != DRIVER_OK) return code;
    fake_driver.pool_reserved_bytes += growth;
    fake_driver.pool_used_bytes += size;
    return DRIVER_OK;
}

int fake_free_address(uint64_t address, bool pooled) {
    uint64_t size = sim_size_of_token(address);
    if (pooled)
        fake_driver.pool_used_bytes -= size;
    else
        fake_free(size);
    return size ? DRIVER_OK : fake_violation();
}

int fake_allocate_real(uint64_t size, uint64_t *address) {
    int code = sim_allocate(size, address);
    if (code == DRIVER_OK) fake_count_own((int64_t)size);
    return code;
}

int fake_free_real(uint64_t address) {
    uint64_t size = 0;
    int code = sim_free(address, &size);
    fake_count_own(-(int64_t)size);
    return code;
}

int fake_create_page(uint64_t size, uint64_t *handle) {
    int code = sim_create_page(&(driver_device){.granularity_bytes = SIM_PAGE_BYTES}, size, handle);
    if (code == DRIVER_OK) fake_count_own((int64_t)size);
    return code;
}

/* The simulator's handle is the page's size. */
int fake_release_page(uint64_t handle) {
    int code = sim_release_page(handle);
    if (code == DRIVER_OK) fake_count_own(-(int64_t)handle);
    return code;
}
