"""Groups of decisions in order of risk and of effect. The riskiest are not always where a review helps most."""

import numpy as np
import pandas as pd

from ope.inference.estimate import Estimate
from ope.inference.multiplicity import band, simultaneous_level


def rank_columns(estimates: list[Estimate], name: str, highest_first: bool) -> pd.DataFrame:
    """Each group's rank, and the best and worst ranks that simultaneous 95% bands allow it."""
    level = simultaneous_level(estimates)
    figures = np.array([[e.value, *band(e, level)] for e in estimates])
    value, low, high = figures.T if highest_first else -figures[:, [0, 2, 1]].T
    ranked = ~np.isnan(value)
    columns = {
        f"{name}_rank": 1 + (value > value[:, None]).sum(axis=1),
        f"{name}_rank_best": 1 + (low > high[:, None]).sum(axis=1),
        f"{name}_rank_worst": len(value) - (high < low[:, None]).sum(axis=1),
    }
    return pd.DataFrame({column: np.where(ranked, ranks, np.nan) for column, ranks in columns.items()})
