"""Command-line coding agents: what each one's hooks are like, and adding them to a project's settings."""
