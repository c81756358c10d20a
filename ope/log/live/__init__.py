"""The database of a live trial: its format, and how it is read as a log."""
