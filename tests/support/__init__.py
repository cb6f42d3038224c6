"""What tests of every folder share."""

import platform
import sys

SIM_COUNTS_TENSORS = (sys.platform, platform.machine()) == ("linux", "x86_64")
