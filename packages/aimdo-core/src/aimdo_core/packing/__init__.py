"""Holds bfloat16 weights in fewer bits, and unpacks them on the device just before each use."""
