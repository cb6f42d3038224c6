"""What tests of every folder share."""

import platform
import sys
import time

SIM_COUNTS_TENSORS = (sys.platform, platform.machine()) == ("linux", "x86_64")


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
