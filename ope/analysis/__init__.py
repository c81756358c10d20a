"""The questions that users put to a log. Each joins a fit, an estimator and an interval."""
