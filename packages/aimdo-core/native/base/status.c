#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/driver.h"

static _Thread_local char message[256];

int aimdo_abi_version(void) { return AIMDO_ABI_VERSION; }

const char *aimdo_last_error(void) { return message; }

int fail(aimdo_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

int check_driver(int code, const char *action) {
    if (code == DRIVER_OK) return AIMDO_OK;
    if (code == DRIVER_CAPTURING)
        return fail(AIMDO_CAPTURING, "could not %s during a graph capture", action);
    if (code == DRIVER_NO_ADDRESSES)
        return fail(AIMDO_EXHAUSTED, "could not %s: %s", action, driver.describe(code));
    return fail(code == DRIVER_OUT_OF_MEMORY ? AIMDO_EXHAUSTED : AIMDO_DRIVER_FAILED,
                "could not %s: %s (driver error %d)", action, driver.describe(code), code);
}
