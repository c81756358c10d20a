"""The analyses that users run on a log. Each one combines fitted models, an estimator and an interval."""
