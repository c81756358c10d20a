"""Findings to one HTML page that needs no network and runs no script."""

from collections.abc import Iterable
from pathlib import Path

from policies import Confirmation, Selection
from stepin.answer import Answer, Units
from stepin.findings import ROUTER, Findings
from stepin.records import records
from stepin.report import plots
from stepin.report.templates import template

_MOST_GROUPS_PLOTTED = 40


def render(
    findings: Findings,
    answer: Answer,
    warnings: Iterable[str],
    confirmation: Confirmation | None = None,
    selection: Selection | None = None,
) -> str:
    units, table = Units.of(findings), findings.table
    effects = findings.effects.to_frame()
    if effects["arm"].nunique() > 1:
        pairs = zip(effects["group"], effects["arm"], strict=True)
        effects["group"] = [f"{findings.arm_names[arm]}: {group}" for group, arm in pairs]
    effects = effects.sort_values("effect", ascending=False, kind="stable")
    plotted = effects[effects.index.isin(effects.nlargest(_MOST_GROUPS_PLOTTED, "n").index)]

    figures = {"forest": plots.forest(plotted, units)}
    if table["gain"].notna().any():
        figures["frontier"] = plots.frontier(table, units, findings.cost)
        if len(table) > 1:
            figures["gains"] = plots.gains(table.iloc[1:], units, findings.baseline)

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
        selected=records(selection.to_frame()) if selection else [],
        confirmation=confirmation,
        rivals=records(confirmation.to_frame()) if confirmation else [],
        check=records(findings.health.to_frame())[0],
        arms=records(findings.health.arms),
        least_balanced=max(records(findings.health.balance), key=lambda row: abs(row["z"]), default=None),
        warnings=list(warnings),
    )
