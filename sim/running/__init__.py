"""Running worlds: trials, rollouts, and the truth."""
