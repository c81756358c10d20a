"""What is fixed before a trial runs: its plan, its size and its logging policy."""
