"""The fastest set-ups that users have: compiled code, LoRA training, small images and video."""
