"""Lets a library's own loader run, and changes only where the bytes end up."""
