"""The result of a benchmark run, and its metrics. docs/bench.md defines each."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ope.analysis.results import Result
from ope.arrays import Bools, Floats
from ope.inference.estimate import Estimate
from stepin.bench import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SETTING = ["scenario", "level", "verdicts"]
_MAX_NO_ESTIMATE = 0.5  # an estimator that fails more often must not win on the few estimates that it gave


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark(Result):
    """The metrics of each estimator in each setting. It prints as its `standings`.

    Attributes:
        table: A row for each scenario, level, use of shadow verdicts and estimator. docs/bench.md has the columns.
        notes: Sentences that explain the standings.
        estimates: A row for each log, estimator and policy, with the estimated gain, its interval and the truth.
    """

    estimates: pd.DataFrame = field(default_factory=pd.DataFrame)

    _decimals = 3

    def standings(self) -> pd.DataFrame:
        """Average each estimator's metrics over all the settings.

        Returns:
            A row for each estimator with shadow verdicts, and then one for each without, the most accurate first.
            `relative_rmse` is a geometric mean, and `least_coverage` is the coverage in the worst setting.
        """
        groups = self.table.groupby(["verdicts", "estimator"], sort=False)
        means = groups[["coverage", "regret_at_1", "false_improvement", "seconds", "crashed"]].mean()
        means.insert(0, "relative_rmse", groups["relative_rmse"].agg(lambda each: np.exp(np.log(each).mean())))
        means.insert(2, "least_coverage", groups["coverage"].min())
        means["often_fails"] = groups["no_estimate"].mean() > _MAX_NO_ESTIMATE
        ranked = means.sort_values(["verdicts", "often_fails", "relative_rmse"], ascending=[False, True, True])
        return ranked.drop(columns="often_fails").reset_index()

    def _summaries(self) -> list[pd.DataFrame]:
        return [self.standings()]

    def plot(self) -> "Figure":
        """Plot the standings.

        Returns:
            A matplotlib figure with each estimator's relative RMSE beside its coverage.
        """
        return plots.standings(self.standings())


def summarize(estimates: pd.DataFrame) -> Benchmark:
    """Compute the metrics from a table with a row for each log, estimator and policy."""
    keys = [*SETTING, "estimator"]
    groups = estimates.groupby(keys, sort=False)
    table = pd.DataFrame([dict(zip(keys, key, strict=True)) | metrics(rows) for key, rows in groups])
    rmse = table["rmse"].clip(lower=1e-9)
    comparable = rmse.where(table["no_estimate"] <= _MAX_NO_ESTIMATE)
    best = comparable.groupby([table[key] for key in SETTING]).transform("min")
    table.insert(table.columns.get_loc("rmse_se") + 1, "relative_rmse", rmse / best)
    notes = [
        f"Settings run: {len(table.drop_duplicates(SETTING[:2]))}, with {table['repeats'].iloc[0]:,} logs each. "
        "relative_rmse is an estimator's RMSE divided by the lowest in the same setting, as a geometric mean over "
        "settings. Coverage should be 0.95, but some scenarios break assumptions that every estimator makes.",
        f"The truth's standard error is at most {table['truth_se'].max():.4f}. These results describe the simulator.",
    ]
    if (estimates["format_version"] == 1).any():
        notes.append(
            "An earlier release began this run. In its estimates, whose format_version is 1, `flagged` means that the "
            "row had any note or the log had a warning, and being model-based is not enough. The metrics `flagged` "
            "and `unflagged_misses` count every estimate as it was flagged."
        )
    return Benchmark(table, tuple(notes), estimates)


def metrics(rows: pd.DataFrame) -> dict[str, float]:
    """Return each metric as NAME, and its Monte Carlo standard error as NAME_se.

    `rows` has one estimator's gains in one setting, sorted by repeat and then by policy. The arrays here and in
    the functions below have shape [repeats, policies].
    """
    repeats = rows["repeat"].nunique()
    gain, low, high, truth, flagged, seconds = (
        rows[name].to_numpy(dtype=float).reshape(repeats, -1)
        for name in ("gain", "low", "high", "truth", "flagged", "seconds")
    )
    has_gain, has_interval = np.isfinite(gain), np.isfinite(low) & np.isfinite(high)
    error = gain - truth
    covers = (low <= truth + 1e-12) & (truth - 1e-12 <= high)
    mse, mse_se = _mean(error**2, has_gain)
    biases = map(_mean, error.T)
    ranked = np.where(has_gain, gain, -np.inf)
    spearman = pd.DataFrame(ranked).rank(axis=1).corrwith(pd.DataFrame(truth).rank(axis=1), axis=1)  # NaN if all tie
    found = {
        "bias": _mean(error),
        "largest_bias": max(biases, key=lambda bias: np.nan_to_num(abs(bias[0]), nan=-1)),
        "rmse": (np.sqrt(mse), mse_se / (2 * np.sqrt(mse)) if mse else 0.0),
        "coverage": _mean(covers, has_interval),
        "width": _mean(np.where(has_interval, high, np.nan) - low),
        "rank_correlation": _mean(spearman.to_numpy()),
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


def _regret(gain: Floats, truth: Floats, k: int) -> Floats:
    """Return the best true gain minus the best among the top k by `gain`, shape [repeats]. Ties go to the worse."""
    top = np.lexsort((truth, -gain), axis=1)[:, :k]
    return truth.max(axis=1) - np.take_along_axis(truth, top, axis=1).max(axis=1)
