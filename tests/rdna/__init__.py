"""Executes the product's Triton kernels as AMD instructions, with no GPU."""
