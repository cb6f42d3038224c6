"""What every operation needs: its GPU, checks of its arguments, and its launches."""
