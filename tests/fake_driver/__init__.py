"""The simulator behind the interfaces of libcuda and libamdhip64, to run the shipped binaries.

`build.py` compiles them into a folder. With that folder in FAKE_DRIVER, and `site/` on the path,
any Python process runs AIMDO_BACKEND's plugin on the fake of its vendor's driver.
"""
