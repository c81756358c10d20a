"""What follows from one review."""
