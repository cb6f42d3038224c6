"""Tests of what a release is made of: the wheels in dist/, and the ways to install them."""
