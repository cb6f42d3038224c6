"""The simulator dressed as libcuda and as libamdhip64, so that the shipped binaries run in CI.

`build.py` compiles the dresses into a folder. With that folder in DRESS, and `site/` on the path,
any Python process runs the plugin that AIMDO_BACKEND names over its dress.
"""
