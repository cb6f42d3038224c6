"""A weight as a tensor that is valid wherever it is read."""
