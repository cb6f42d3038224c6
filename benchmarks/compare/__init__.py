"""Two builds of aimdo, in one run."""
