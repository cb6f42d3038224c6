"""Checks and times the operations, for `python -m aimdo_kernels` and `aimdo doctor`."""
