"""Other uses than one transformer in RAM."""
