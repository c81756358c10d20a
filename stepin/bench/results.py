"""The result of a benchmark run."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ope.analysis.results import Result
from stepin.bench import plots
from stepin.bench.metrics import metrics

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
    best = (
        rmse.where(table["no_estimate"] <= _MAX_NO_ESTIMATE).groupby([table[key] for key in SETTING]).transform("min")
    )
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
