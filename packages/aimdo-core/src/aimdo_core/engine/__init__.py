"""Decides which of a model's segments stay on the device, and which stream."""
