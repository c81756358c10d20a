"""Pure functions from arrays to scores. Fitting comes before them, and intervals after."""
