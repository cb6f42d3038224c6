"""Primitives for device memory, host memory and files, which know of no model."""
