"""A long run of many threads and processes on one card."""
