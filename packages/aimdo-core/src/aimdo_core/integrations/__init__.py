"""What we know of other libraries, in a file for each. None is needed, and we import none."""
