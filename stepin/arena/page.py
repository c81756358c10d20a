"""An arena as one HTML page that needs no network and runs no script."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stepin.arena import plots
from stepin.arena.ranking import Arena
from stepin.records import records
from stepin.report.templates import template


def render(arena: Arena | None, warnings: Iterable[str], filters: Mapping[str, Any] | None = None) -> str:
    """With `filters`, the page has a form for them. With no arena, it has only that and the warnings."""
    if arena is None:
        return template("arena.html").render(source="", board=[], warnings=list(warnings), filters=filters)
    table, dimensions, trends = arena.table, arena.by("dimension"), arena.trends
    leaders = table.dropna(subset="net").head(plots.MOST_SERIES)
    figures = {"board": plots.leaderboard(table)}
    if dimensions.dropna(subset="net")["dimension"].nunique() >= 3:
        figures["radar"] = plots.radar(dimensions, leaders["model"].tolist())
    if trends["net"].notna().any():
        figures["trends"] = plots.trends(trends, leaders["model"].tolist())
    if leaders["cost"].notna().any():
        figures["costs"] = plots.costs(leaders)
    parts = {"dimension": dimensions} | {name: arena.by(name) for name in ("task_type", "segment")}
    agreement = arena._sessions.agreement
    return template("arena.html").render(
        source=Path(arena._sessions.source).name,
        board=records(table),
        figures=figures,
        most_series=plots.MOST_SERIES,
        pairs=records(arena.pairs),
        breakdowns={
            name: {
                group: {row["model"]: row for row in records(rows)} for group, rows in part.groupby(name, sort=False)
            }
            for name, part in parts.items()
            if len(part)
        },
        alarms=records(trends[trends["alarm"]].drop_duplicates("model")),
        agreement=[] if agreement is None else records(agreement),
        notes=arena.notes,
        warnings=list(warnings),
        filters=filters,
    )
