"""What each turn of a conversation says about how the agent is doing."""
