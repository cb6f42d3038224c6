#include "residency/map_wait.h"

bool map_wait_is_due(void) {
    return driver.maps_would_wait && !aimdo_capture_active() && driver.maps_would_wait();
}

/* On an event, since a wait for the stream itself can hold up others who use it. If that fails,
 * the mapping does the waiting. */
driver_scope map_wait(aimdo_device *device, driver_scope scope) {
    void *idle = NULL;
    if (!map_wait_is_due() || driver.create_event(EVENT_BLOCKS_THREAD, &idle)) return scope;
    int code = driver.record_event(idle, NULL);
    os_unlock(&device->resize);
    if (code == DRIVER_OK) driver.wait_for_event(idle);
    RETRY(code, driver.destroy_event(idle));
    driver.leave(&device->hardware, &scope);
    return device_begin_resize(device);
}
