"""What users may rely on: the released interface, its types, and the packages' metadata."""
