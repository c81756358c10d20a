"""What is settled before a trial: its plan, its size and its coin."""
