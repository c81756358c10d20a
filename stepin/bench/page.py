"""A benchmark as one HTML page."""

from typing import Any

import numpy as np
import pandas as pd

from stepin.bench import plots
from stepin.bench.results import Benchmark
from stepin.bench.scenarios import scenarios_named
from stepin.records import records
from stepin.report.templates import template

_CLEAR = 2.5  # Monte Carlo errors


def render(result: Benchmark, settings: dict[str, Any]) -> str:
    table, standings = result.table, result.standings()
    names, figures = list(standings["estimator"].unique()), {"standings": result.plot()}
    for verdicts, rows in table.groupby("verdicts"):
        figures |= {f"{column} {verdicts}": plots.grid(rows, names, column) for column in ("relative_rmse", "coverage")}
    crashes = result.estimates.dropna(subset="error").drop_duplicates(
        ["scenario", "level", "verdicts", "estimator", "repeat"]
    )
    return template("bench.html").render(
        source=f"the {settings['preset']} preset",
        settings=settings,
        notes=result.notes,
        standings=records(standings),
        figures=figures,
        crowded=plots.crowded(names),
        scenarios=[
            (each, records(table[table["scenario"] == each.name])) for each in scenarios_named(settings["scenarios"])
        ],
        losses={name: losses(table, name) for name in names},
        crashes=records(crashes.value_counts(["estimator", "error"]).head(20).reset_index()),
    )


def losses(table: pd.DataFrame, name: str) -> list[str]:
    """The settings where an estimator clearly covers too seldom, or is clearly beaten."""
    found = []
    for (scenario, level, verdicts), rows in table.groupby(["scenario", "level", "verdicts"], sort=False):
        (ours,), faults = rows[rows["estimator"] == name].itertuples(), []
        if ours.coverage + _CLEAR * max(ours.coverage_se, 0.01) < 0.95:
            faults.append(f"it covers {ours.coverage:.0%} of the time")
        for best in rows[rows["relative_rmse"] == 1].head(1).itertuples():
            if ours.rmse - best.rmse > _CLEAR * np.hypot(ours.rmse_se, best.rmse_se):
                faults.append(f"it errs {ours.relative_rmse:.1f} times as much as {best.estimator}")
        if faults:
            found.append(f"{scenario} ({level}), with{'' if verdicts else 'out'} verdicts: {', and '.join(faults)}.")
    return found
