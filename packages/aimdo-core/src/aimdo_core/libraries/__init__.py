"""What we know of other libraries that offload. None is needed, and we import none."""
