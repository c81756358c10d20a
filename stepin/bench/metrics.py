"""An estimator's metrics, from its gains on repeated logs. docs/bench.md defines each."""

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from ope.arrays import Bools, Floats
from ope.inference.estimate import Estimate


def metrics(rows: pd.DataFrame) -> dict[str, float]:
    """Return each metric as NAME, and its Monte Carlo standard error as NAME_se.

    `rows` has one estimator's gains in one setting, sorted by repeat and then by policy. The arrays in this module
    have shape [repeats, policies].
    """
    repeats = rows["repeat"].nunique()
    gain, low, high, truth, flagged, seconds = (
        rows[name].to_numpy(dtype=float).reshape(repeats, -1)
        for name in ("gain", "low", "high", "truth", "flagged", "seconds")
    )
    has_gain, has_interval = np.isfinite(gain), np.isfinite(low) & np.isfinite(high)
    error = np.where(has_gain, gain - truth, 0.0)
    covers = (low <= truth + 1e-12) & (truth - 1e-12 <= high)
    mse, mse_se = _mean(error**2, has_gain)
    biases = [_mean(error[:, k], has_gain[:, k]) for k in range(truth.shape[1])]
    ranked = np.where(has_gain, gain, -np.inf)
    found = {
        "bias": _mean(error, has_gain),
        "largest_bias": max(biases, key=lambda bias: np.nan_to_num(abs(bias[0]), nan=-1)),
        "rmse": (np.sqrt(mse), mse_se / (2 * np.sqrt(mse)) if mse else 0.0),
        "coverage": _mean(covers, has_interval),
        "width": _mean(np.where(has_interval, high, 0) - np.where(has_interval, low, 0), has_interval),
        "rank_correlation": _mean(_spearman(ranked, truth)),
        **{f"regret_at_{k}": _mean(_regret(ranked, truth, k), has_gain.any(axis=1)) for k in (1, 3)},
        "false_improvement": _mean(low > 1e-12, has_interval & (truth <= 0)),
        "seconds": _mean(seconds[:, 0]),
        "crashed": _mean(rows["error"].notna().to_numpy().reshape(repeats, -1)[:, 0]),
        "no_estimate": _mean(~has_gain),
        "no_interval": _mean(~has_interval),
        "flagged": _mean(flagged, has_gain),
        "unflagged_misses": _mean(~covers & (flagged == 0), has_interval),
    }
    columns: dict[str, float] = {}
    for name, (value, se) in found.items():
        columns |= {name: value, f"{name}_se": se}
    return columns | {"truth_se": rows["truth_se"].max(), "repeats": repeats}


def _mean(values: Floats | Bools, counted: Bools | None = None) -> tuple[float, float]:
    """Return the mean of the `counted` values (by default, the finite ones) and its standard error.

    The policies of a repeat share one log, so the error is clustered by repeat.
    """
    counted = np.isfinite(values) if counted is None else counted
    estimate = Estimate.from_scores(values[counted].astype(float), np.nonzero(counted)[0])
    return estimate.value, estimate.se


def _spearman(gain: Floats, truth: Floats) -> Floats:
    """Return the rank correlation in each repeat, shape [repeats]. It is NaN where either side is all ties."""
    estimated, true = (rankdata(values, axis=1) - (values.shape[1] + 1) / 2 for values in (gain, truth))
    spread = np.sqrt((estimated**2).sum(axis=1) * (true**2).sum(axis=1))
    return np.divide((estimated * true).sum(axis=1), spread, out=np.full(len(gain), np.nan), where=spread > 0)


def _regret(gain: Floats, truth: Floats, k: int) -> Floats:
    """Return the best true gain minus the best among the top k by `gain`, shape [repeats]. Ties go to the worse."""
    top = np.lexsort((truth, -gain), axis=1)[:, :k]
    return truth.max(axis=1) - np.take_along_axis(truth, top, axis=1).max(axis=1)
