"""Run `python -m benchmarks` from the top of the checkout. See docs/benchmarks.md."""
