"""Standard errors, intervals, simultaneous bands and finite-sample bounds.

Everything here works on scores, so every estimator shares it.
"""
