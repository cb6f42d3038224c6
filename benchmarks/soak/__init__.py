"""Long runs, and large counts."""
