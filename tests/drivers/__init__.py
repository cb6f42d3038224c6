"""Tests of what each vendor and system does differently. They need a dress, and no torch."""
