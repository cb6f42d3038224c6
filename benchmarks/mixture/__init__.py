"""A mixture of experts with real routing."""
