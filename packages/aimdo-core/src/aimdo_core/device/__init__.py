"""One GPU: its settings, its budget, and what it shares among those that use it."""
