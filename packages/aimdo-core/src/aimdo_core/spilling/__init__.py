"""Moves tensors other than weights to RAM while VRAM is short, and back."""
