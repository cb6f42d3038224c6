"""What the benchmarks share: the models, the gauges, and a card of a chosen size."""
