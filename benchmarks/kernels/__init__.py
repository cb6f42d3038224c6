"""A whole model on aimdo-kernels. `python -m aimdo_kernels` times them one by one."""
