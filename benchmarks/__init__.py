"""Long measurements. `python -m benchmarks` writes each into the docs that quote it."""
