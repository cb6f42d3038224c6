"""A weight's state, and each way to read it."""
