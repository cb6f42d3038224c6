"""Where a weight's bytes live on the host."""
