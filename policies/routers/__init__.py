"""Trained routers: how they decide, and how they are saved. Nothing here needs torch."""
