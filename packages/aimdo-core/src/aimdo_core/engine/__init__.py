"""Decides which weights stay on the device and which stream, and leases them for use."""
