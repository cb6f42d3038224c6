"""The shipped ROCm plugin on AMD's own HIP and HSA runtimes, over a stand-in for the kernel driver.

`build.py` makes a folder for one runtime, and REAL_HIP names that folder. `ci/test-hip` does both.
"""
