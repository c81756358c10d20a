"""Learned routers: how they decide, and their file. Nothing here needs torch."""
