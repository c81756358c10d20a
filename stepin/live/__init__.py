"""Trials on a real agent."""
