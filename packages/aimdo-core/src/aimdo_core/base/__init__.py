"""What needs no GPU, no plugin and no torch."""
