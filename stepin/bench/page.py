"""A benchmark as one HTML page."""

from typing import Any

import numpy as np
import pandas as pd

from stepin.bench import plots
from stepin.bench.results import SETTING, Benchmark
from stepin.bench.scenarios import scenarios_named
from stepin.records import records
from stepin.report.templates import template

_CLEAR_Z = 2.5  # a difference is clear if it exceeds this many Monte Carlo standard errors


def render(result: Benchmark, settings: dict[str, Any]) -> str:
    """Return the page's HTML. `settings` is the content of bench.json."""
    table, standings = result.table, result.standings()
    names = list(standings["estimator"].unique())
    figures = {"standings": plots.standings(standings)}
    for verdicts, rows in table.groupby("verdicts"):
        figures |= {f"{column} {verdicts}": plots.grid(rows, names, column) for column in ("relative_rmse", "coverage")}
    crashes = result.estimates.dropna(subset="error").drop_duplicates([*SETTING, "estimator", "repeat"])
    return template("bench.html").render(
        source=f"the {settings['preset']} preset",
        settings=settings,
        notes=result.notes,
        standings=records(standings),
        figures=figures,
        crowded=plots.is_crowded(names),
        scenarios=[
            (each, records(table[table["scenario"] == each.name])) for each in scenarios_named(settings["scenarios"])
        ],
        losses={name: _losses(table, name) for name in names},
        crashes=records(crashes.value_counts(["estimator", "error"]).head(20).reset_index()),
    )


def _losses(table: pd.DataFrame, name: str) -> list[str]:
    """Return a sentence for each setting in which the estimator's coverage is clearly low, or its RMSE clearly high."""
    found = []
    for (scenario, level, verdicts), rows in table.groupby(SETTING, sort=False):
        (own,) = rows[rows["estimator"] == name].itertuples()
        faults = []
        if own.coverage + _CLEAR_Z * max(own.coverage_se, 0.01) < 0.95:
            faults.append(f"its coverage is {own.coverage:.0%}")
        for best in rows[rows["relative_rmse"] == 1].head(1).itertuples():
            if own.rmse - best.rmse > _CLEAR_Z * np.hypot(own.rmse_se, best.rmse_se):
                faults.append(f"its RMSE is {own.relative_rmse:.1f} times that of {best.estimator}")
        if faults:
            found.append(f"{scenario} ({level}), with{'' if verdicts else 'out'} verdicts: {', and '.join(faults)}.")
    return found
