"""Finds tensors in files."""
