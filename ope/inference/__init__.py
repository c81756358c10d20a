"""Standard errors, intervals, bands and bounds, written once, on scores."""
