"""Importance sampling with clipped weights: stepin bench --estimator examples/my_estimator.py:clipped"""

import numpy as np


def clipped(rows, target):
    """Return one score per episode. `target[i, a]` is the policy's probability of arm a on row i."""
    ratio = target[np.arange(len(rows)), rows["assigned"]] / rows["pscore"]
    weight = ratio.groupby(rows["episode"]).prod().clip(upper=20)
    outcome = rows.groupby("episode")["outcome"].first()
    return outcome.mean() + weight * (outcome - outcome.mean())
