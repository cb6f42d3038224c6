"""The fastest set-ups that users have: compiled code, graphs, LoRA training and video."""
