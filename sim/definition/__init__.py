"""The dataclasses that define a world, and the checks on them."""
