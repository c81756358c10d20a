"""From a log to a router."""
