"""What a world is made of, and the checks on it."""
