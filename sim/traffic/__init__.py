"""Simulated chat sessions, for testing the arena against known model skills."""
