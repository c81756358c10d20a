"""Estimators: functions from arrays to one score per episode. Models are fitted before, and intervals made after."""
