"""Chooses a plugin, and binds to its native library and to torch's side of the device."""
