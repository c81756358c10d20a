"""The report as one HTML page, which needs no network and runs no script."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from policies import Confirmation, Selection
from stepin.answer import Answer
from stepin.findings import ROUTER, UNSUPPORTED, Findings
from stepin.records import records
from stepin.report import plots
from stepin.report.templates import template

_MAX_GROUPS_PLOTTED = 40


def render(
    findings: Findings,
    answer: Answer,
    warnings: Sequence[object],
    confirmation: Confirmation | None = None,
    selection: Selection | None = None,
) -> str:
    """Return the page's HTML. A study also passes its confirmation, and its selection if it had a plan."""
    figures, effects, plotted = {}, pd.DataFrame(), pd.DataFrame()
    if findings.effects:
        effects = _best_first(findings.effects.to_frame(), findings)
        plotted = effects[effects.index.isin(effects.nlargest(_MAX_GROUPS_PLOTTED, "n").index)]
        figures["forest"] = plots.forest(plotted, findings)
    if findings.table["gain"].notna().any():
        figures["frontier"] = plots.frontier(findings)
        if len(findings.table) > 1:
            figures["gains"] = plots.gains(findings)

    others = findings.by_estimator
    others = others[(others["policy"] != findings.baseline) & others["diagnostics"].map(UNSUPPORTED.isdisjoint)]
    return template("report.html").render(
        source=Path(findings.log.source).name,
        answer=answer,
        findings=findings,
        units=findings.units,
        figures=figures,
        effects=records(effects),
        groups_plotted=len(plotted),
        policies=records(findings.table),
        router_name=ROUTER,
        estimators=list(others["estimator"].unique()),
        by_estimator={name: records(rows) for name, rows in others.groupby("policy", sort=False)},
        selection=selection,
        confirmation=confirmation,
        check=records(findings.health.table)[0],
        regimes=records(findings.health.regimes),
        stochastic_episodes=findings.log.within_regimes().n_episodes,
        least_balanced=max(records(findings.health.balance), key=lambda row: abs(row["z"]), default=None),
        warnings=warnings,
    )


def _best_first(effects: pd.DataFrame, findings: Findings) -> pd.DataFrame:
    """Sort the effects, and name each group's treatment if there are several."""
    if effects["arm"].nunique() > 1:
        pairs = zip(effects["group"], effects["arm"], strict=True)
        effects["group"] = [f"{findings.arm_names[findings.log.arms.position(arm)]}: {group}" for group, arm in pairs]
    return effects.sort_values("effect", ascending=findings.outcome.lower_is_better, kind="stable")
