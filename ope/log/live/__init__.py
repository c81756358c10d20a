"""The database of a live trial: its schema, and how it is read as a log."""
