"""What makes other libraries use the kernels."""
