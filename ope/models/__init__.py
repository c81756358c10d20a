"""What is fitted once per log and outcome, and shared by every policy and effect."""
