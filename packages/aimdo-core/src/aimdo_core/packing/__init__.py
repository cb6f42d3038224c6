"""Holds bfloat16 weights in fewer bits, and widens them on the device just before each use."""
