"""`offload`, and `load`, which lets a library's loader run and changes where the bytes end up."""
