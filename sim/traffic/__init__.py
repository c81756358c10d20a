"""Simulated traffic for the arena."""
