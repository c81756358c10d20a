"""Gains from a log too large for memory: a sample fits the model, and each partition sends back sums."""
