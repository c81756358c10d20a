"""Signals: evidence in each turn of a conversation, such as praise or a failed call, of how the agent is doing."""
