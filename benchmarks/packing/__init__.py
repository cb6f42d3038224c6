"""Packed weights, and the fallbacks."""
