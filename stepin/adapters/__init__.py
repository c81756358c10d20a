"""Attaching a trial to an agent framework. Each module needs its own extra."""
