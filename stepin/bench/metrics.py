"""From an estimator's gains on repeated logs to its metrics. Each has a Monte Carlo error, in NAME_se."""

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from ope.arrays import Bools, Floats
from ope.inference.estimate import Estimate

Figure = tuple[float, float]


def metrics(rows: pd.DataFrame) -> dict[str, float]:
    """`rows` are one estimator's in one setting, by repeat and then by policy."""
    repeats = rows["repeat"].nunique()
    gain, low, high, truth, flagged, seconds = (
        rows[name].to_numpy(dtype=float).reshape(repeats, -1)
        for name in ("gain", "low", "high", "truth", "flagged", "seconds")
    )
    given, bounded = np.isfinite(gain), np.isfinite(low) & np.isfinite(high)
    error, crashed = np.where(given, gain - truth, 0.0), rows["error"].notna().to_numpy().reshape(repeats, -1)[:, 0]
    covers, (squares, squares_se) = (low <= truth + 1e-12) & (truth - 1e-12 <= high), _mean(error**2, given)
    biases = [_mean(error[:, k], given[:, k]) for k in range(truth.shape[1])]
    ranked = np.where(given, gain, -np.inf)
    found = {
        "bias": _mean(error, given),
        "largest_bias": max(biases, key=lambda bias: np.nan_to_num(abs(bias[0]), nan=-1)),
        "rmse": (np.sqrt(squares), squares_se / (2 * np.sqrt(squares)) if squares else 0.0),
        "coverage": _mean(covers, bounded),
        "width": _mean(np.where(bounded, high, 0) - np.where(bounded, low, 0), bounded),
        "rank_correlation": _mean(correlation := _spearman(ranked, truth), np.isfinite(correlation)),
        **{f"regret_at_{k}": _mean(_regret(ranked, truth, k), given.any(axis=1)) for k in (1, 3)},
        "false_improvement": _mean(low > 1e-12, bounded & (truth <= 0)),
        "seconds": _mean(seconds[:, 0], np.isfinite(seconds[:, 0])),
        "crashed": _mean(crashed, np.ones(repeats, dtype=bool)),
        "no_estimate": _mean(~given, np.ones_like(given)),
        "no_interval": _mean(~bounded, np.ones_like(given)),
        "flagged": _mean(flagged, given),
        "unflagged_misses": _mean(~covers & (flagged == 0), bounded),
    }
    columns = {
        name + suffix: part for name, pair in found.items() for suffix, part in zip(("", "_se"), pair, strict=True)
    }
    return columns | {"truth_se": rows["truth_se"].max(), "repeats": repeats}


def _mean(values: Floats | Bools, counted: Bools) -> Figure:
    """Policies share a log, so the error is clustered by repeat."""
    estimate = Estimate.from_scores(values[counted].astype(float), np.nonzero(counted)[0])
    return estimate.value, estimate.se


def _spearman(gain: Floats, truth: Floats) -> Floats:
    ours, theirs = (rankdata(values, axis=1) - (values.shape[1] + 1) / 2 for values in (gain, truth))
    spread = np.sqrt((ours**2).sum(axis=1) * (theirs**2).sum(axis=1))
    return np.divide((ours * theirs).sum(axis=1), spread, out=np.full(len(gain), np.nan), where=spread > 0)


def _regret(gain: Floats, truth: Floats, k: int) -> Floats:
    """The best true gain, less the best among the k policies ranked first. A tie goes to the worse policy."""
    first = np.lexsort((truth, -gain), axis=1)[:, :k]
    return truth.max(axis=1) - np.take_along_axis(truth, first, axis=1).max(axis=1)
