"""Tests of what each vendor and system does differently. They need a fake driver, and no torch."""
