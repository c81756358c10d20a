"""Gymnasium environments for each world, and wrappers that run a randomized trial on any environment."""
