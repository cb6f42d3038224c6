"""aimdo-kernels."""
