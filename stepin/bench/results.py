"""What a run found."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ope.analysis.results import Result
from stepin.bench import plots
from stepin.bench.metrics import metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SETTING = ["scenario", "level", "verdicts"]


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark(Result):
    """One row per scenario, level, use of verdicts and estimator. `estimates` has every single gain."""

    estimates: pd.DataFrame = field(default_factory=pd.DataFrame)

    _decimals = 3

    def standings(self) -> pd.DataFrame:
        """Each estimator over all the settings, with verdicts and without, the most accurate first."""
        by_estimator = self.table.groupby(["verdicts", "estimator"], sort=False)
        means = by_estimator[
            ["coverage", "regret_at_1", "false_improvement", "seconds", "crashed", "no_estimate"]
        ].mean()
        means.insert(0, "relative_rmse", by_estimator["relative_rmse"].agg(lambda each: np.exp(np.log(each).mean())))
        means.insert(2, "least_coverage", by_estimator["coverage"].min())
        # One that seldom answers must not lead on the few answers that it gave.
        ranked = means.assign(unreliable=means.pop("no_estimate") > 0.5).reset_index()
        ranked = ranked.sort_values(["verdicts", "unreliable", "relative_rmse"], ascending=[False, True, True])
        return ranked.drop(columns="unreliable").reset_index(drop=True)

    def _summaries(self) -> list[pd.DataFrame]:
        return [self.standings()]

    def plot(self) -> "Figure":
        """Each estimator's error against its coverage."""
        return plots.standings(self.standings())


def benchmark_of(estimates: pd.DataFrame) -> Benchmark:
    keys = [*_SETTING, "estimator"]
    groups = estimates.groupby(keys, sort=False)
    table = pd.DataFrame([dict(zip(keys, key, strict=True)) | metrics(rows) for key, rows in groups])
    rmse = table["rmse"].clip(lower=1e-9)
    best = rmse.where(table["no_estimate"] <= 0.5).groupby([table[key] for key in _SETTING]).transform("min")
    table.insert(table.columns.get_loc("rmse_se") + 1, "relative_rmse", rmse / best)
    notes = (
        f"Settings: {len(table.drop_duplicates(_SETTING[:2]))}, with {table['repeats'].iloc[0]:,} logs of each. "
        "relative_rmse is the error of a gain over the best estimator's in the same setting, as a geometric mean. "
        "Coverage should be 0.95, but some scenarios break what every estimator assumes.",
        f"The truth's own error is at most {table['truth_se'].max():.4f}. These figures describe the simulator.",
    )
    return Benchmark(table, notes, estimates)
