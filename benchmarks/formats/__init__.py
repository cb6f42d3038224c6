"""Models as they are published: quantised files, and loading with `aimdo.load`."""
