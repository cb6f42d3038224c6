/* Has a HIP runtime's name, and is not the one that torch uses. */
#include "fake_driver.h"

EXPORT int hipMalloc(void) { return 1; }
