"""Nuisance models: what is fitted once for a log and an outcome, and shared by every policy and effect."""
