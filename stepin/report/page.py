"""The report as one HTML page, which needs no network and runs no script."""

from collections.abc import Sequence
from pathlib import Path

from policies import Confirmation, Selection
from stepin.answer import Answer, Units
from stepin.findings import ROUTER, Findings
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
    units, table, outcome = Units.of(findings), findings.table, findings.outcome
    effects = findings.effects.to_frame()
    if effects["arm"].nunique() > 1:
        pairs = zip(effects["group"], effects["arm"], strict=True)
        effects["group"] = [f"{findings.arm_names[arm]}: {group}" for group, arm in pairs]
    effects = effects.sort_values("effect", ascending=outcome.lower_is_better, kind="stable")  # most helpful first
    plotted = effects[effects.index.isin(effects.nlargest(_MAX_GROUPS_PLOTTED, "n").index)]

    figures = {"forest": plots.forest(plotted, units, outcome)}
    if table["gain"].notna().any():
        figures["frontier"] = plots.frontier(table, units, outcome, findings.cost)
        if len(table) > 1:
            figures["gains"] = plots.gains(table.iloc[1:], units, outcome, findings.baseline)

    others = findings.by_estimator[findings.by_estimator["policy"] != findings.baseline]
    return template("report.html").render(
        source=Path(findings.log.source).name,
        answer=answer,
        findings=findings,
        units=units,
        figures=figures,
        effects=records(effects),
        groups_plotted=len(plotted),
        policies=records(table),
        router_name=ROUTER,
        estimators=list(others["estimator"].unique()),
        by_estimator={name: records(rows) for name, rows in others.groupby("policy", sort=False)},
        selection=selection,
        confirmation=confirmation,
        check=records(findings.health.to_frame())[0],
        least_balanced=max(records(findings.health.balance), key=lambda row: abs(row["z"]), default=None),
        warnings=warnings,
    )
