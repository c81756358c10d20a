"""`rank`, and its result."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ope.analysis.results import Result, with_diagnostics
from ope.diagnostics import Code, Diagnostic
from ope.errors import InputError, choices, listed, shown, warn
from ope.files.cells import spelling_concern
from ope.tuning import TUNING
from stepin.arena import standings
from stepin.arena.contrasts import Contrasts
from stepin.arena.dimensions import DIMENSIONS, read_weights
from stepin.arena.table import Sessions, read_sessions
from stepin.arena.units import Units, by_user, cluster_column, is_sticky
from stepin.traces.importing import Files
from stepin.traces.session import time_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_MODELS = 50
_CLEAR_Z = 4.5
_COLUMNS = (
    "model",
    "net",
    "se",
    "low",
    "high",
    "n",
    "rank",
    "rank_best",
    "rank_worst",
    "shrunk",
    "average",
    "cost",
    "ess",
    "missing",
    "method",
    "note",
)


@dataclass(frozen=True, eq=False, repr=False)
class Arena(Result):
    """One row per model, best first. `net` is its score less the reference set's mean, on the same work."""

    _sessions: Sessions = field(kw_only=True)
    _contrasts: Contrasts = field(kw_only=True)
    _reference: list[int] = field(kw_only=True)
    _window: float | None = field(kw_only=True)

    _headline = ("model", "net", "low", "high", "rank_best", "rank_worst", "shrunk", "average", "n")

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """Every two models, over the period in which both could be drawn, with the false discovery rate held to 5%."""
        return standings.pairwise(self._contrasts)

    def by(self, column: str) -> pd.DataFrame:
        """Nets within each "task_type" or "segment", or on each "dimension"."""
        if column in ("task_type", "segment"):
            return standings.breakdown(self._contrasts, self._reference, column)
        if column != "dimension":
            raise InputError(f"There is no breakdown by {shown(column)}. Choose from: task_type, segment, dimension.")
        units, rows = self._contrasts.units, []
        for name in (name for name in DIMENSIONS if name in units.rows and units.rows[name].notna().any()):
            contrasts = Contrasts(units, units.rows[name].to_numpy())
            nets = contrasts.nets(self._reference, np.ones(len(units.rows), dtype=bool))
            rows += [
                {"dimension": name, "model": model, **contrasts.estimate(net).columns("net")}
                for model, net in zip(units.models, nets, strict=True)
            ]
        return pd.DataFrame(rows, columns=["dimension", "model", "net", "se", "low", "high"])

    @cached_property
    def trends(self) -> pd.DataFrame:
        """Nets in rolling windows, with drift alarms. Under sticky assignment, from each user's first session."""
        units = self._contrasts.units
        contrasts = (
            Contrasts(units, units.rows["first_score"].to_numpy()) if "first_score" in units.rows else self._contrasts
        )
        table = standings.trends(contrasts, self._reference, self._window)
        if self._sessions.has_dates:
            table[["start", "end"]] = table[["start", "end"]].apply(
                lambda each: pd.to_datetime(each, unit="s").dt.strftime("%Y-%m-%dT%H:%MZ")
            )
        return table

    def plot(self) -> "Figure":
        from stepin.arena.plots import leaderboard

        return leaderboard(self.table)


def rank(
    sessions: Files | pd.DataFrame,
    *,
    score: str | None = None,
    reference: Iterable[str] | None = None,
    sticky: bool | None = None,
    weights: str | PathLike[str] | Mapping[str, float] | None = None,
    rules: str | PathLike[str] | None = None,
    labels: str | PathLike[str] | None = None,
    since: str | float | None = None,
    until: str | float | None = None,
    task_type: str | None = None,
    window: str | float | None = None,
    map: Mapping[str, str] | None = None,
) -> Arena:
    """Rank the models of a TABLE, of traces or imported transcripts, or of a server's database.

    `score` is a column or a dimension. `reference` is the set that each model is measured against; declare it, so that
    a model's joining moves no other's score. `sticky` says whether users keep their model, if the data do not.
    `window` is the length of a trend's, such as "7D".
    """
    shares = read_weights(weights if weights is None or isinstance(weights, Mapping) else Path(weights))
    found = read_sessions(
        sessions, score, map or {}, shares, Path(rules) if rules else None, Path(labels) if labels else None
    )
    units, sticky = _units(found, sticky, since, until, task_type)
    contrasts, against = Contrasts(units, units.rows["score"].to_numpy()), _reference(units, reference, found.source)
    table = standings.leaderboard(contrasts, against)
    totals = units.rows.groupby("model")[["n", "missing", "average"]].sum().loc[units.models].reset_index(drop=True)
    table = table.assign(**totals[["n", "missing"]].astype(int), average=totals["average"] / totals["n"])
    table = table.assign(
        method="randomized" if units.randomized else "observational", diagnostics=_doubts(units, table)
    )
    table = with_diagnostics(table, "model").sort_values("net", ascending=False, kind="stable", ignore_index=True)
    notes = (*_notes(found, units, against, sticky), *found.notes)
    return Arena(
        table[list(_COLUMNS)],
        notes,
        _sessions=found,
        _contrasts=contrasts,
        _reference=against,
        _window=_seconds(window),
    )


def _units(
    found: Sessions, sticky: bool | None, since: str | float | None, until: str | float | None, task_type: str | None
) -> tuple[Units, bool]:
    """The sessions that pass the filters, merged by user if users keep their model; and whether they do."""
    rows = found.rows.sort_values(["time", "session"], kind="stable", ignore_index=True)
    if (since is not None or until is not None) and rows["time"].isna().any():
        raise InputError(f"{found.source}: has no time for every session, so it cannot be filtered by time.")
    _warn_of_spellings(rows, found.source)
    sticky = is_sticky(rows) if sticky is None else sticky
    rows = rows if until is None else rows[rows["time"] < _moment(until)]
    rows = rows.assign(
        n=rows["score"].notna() * 1.0, missing=rows["score"].isna() * 1.0, average=rows["score"].fillna(0)
    )
    chosen = (
        by_user(rows, [name for name in ("score", "cost", *DIMENSIONS) if name in rows], ["n", "missing", "average"])
        if sticky
        else rows
    )
    chosen = chosen if since is None else chosen[chosen["time"] >= _moment(since)]
    chosen = chosen if task_type is None else chosen[chosen["task_type"] == task_type]
    if not 2 <= (count := chosen.dropna(subset="score")["model"].nunique()) <= MAX_MODELS:
        where = " that pass the filters" * ((len(chosen) < len(rows) and not sticky) or until is not None)
        raise InputError(
            f"{found.source}: its scored sessions{where} have {count:,} models. An arena needs 2 to {MAX_MODELS}."
        )
    units = Units.of(chosen.reset_index(drop=True))
    if not units.randomized and not units.common() and (timeless := Units.of(units.rows, by_time=False)).common():
        units = timeless  # such as runs of a benchmark, one model after another
        warn(
            Code.CONFOUNDED_BY_TIME,
            f"{found.source}: the models ran at different times, so whatever else changed then counts as theirs.",
        )
    return units, sticky


def _warn_of_spellings(rows: pd.DataFrame, source: str) -> None:
    for column in ("model", "task_type", "segment"):
        if concern := spelling_concern(rows[column].dropna().unique(), column):
            warn(Code.SIMILAR_SPELLINGS, f"{source}: {concern}")


def _moment(given: str | float) -> float:
    if (seconds := time_of(given)) is None:
        raise InputError(f"{shown(given)} is not a time. Write it as 2026-01-31 or 2026-01-31T09:30Z.")
    return seconds


def _seconds(window: str | float | None) -> float | None:
    if window is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d*)?) ?([hdw]?)", str(window).lower())
    if not found or not float(found[1]):
        raise InputError(
            f"window is {shown(window)}. Write hours, days or weeks, as in 7d, or a number in the table's units."
        )
    return float(found[1]) * {"": 1, "h": 3600, "d": 86_400, "w": 604_800}[found[2]]


def _reference(units: Units, declared: Iterable[str] | None, source: str) -> list[int]:
    if declared is not None:
        names = [declared] if isinstance(declared, str) else list(dict.fromkeys(declared))
        for name in (name for name in names or [""] if name not in units.models):
            raise InputError(
                f"{source}: has no sessions of the reference model {shown(name)}. {choices(name, units.models)}"
            )
        return [units.models.index(name) for name in names]
    if not (common := units.common()):
        raise InputError(
            f"{source}: no model could be drawn beside every other, at one time and on one task type, so they cannot "
            "all be compared. Name a reference with --reference, or narrow the time with --since."
        )
    return common


def _doubts(units: Units, table: pd.DataFrame) -> list[list[Diagnostic]]:
    doubts = []
    codes = [Code.NO_INTERVAL, Code.LOW_ESS, Code.PROPENSITY_MISMATCH, Code.CONSTANT_OUTCOME, Code.MISSING_OUTCOME_BIAS]
    for k, row in enumerate(table.to_dict("records")):
        offered = units.available[:, k]
        own = np.bincount(units.cluster, offered * ((units.drawn == k) / units.rows["propensity"].to_numpy() - 1))
        reasons = {
            "it has too few sessions alongside a reference model to be compared": np.isnan(row["net"]),
            f"it has fewer than {standings.LEAST_ESS} effective draws, so the interval may be too narrow": 0
            < row["ess"]
            < standings.LEAST_ESS,
            "its draws do not follow the logged propensities, so the estimate may be biased": row["ess"]
            >= standings.LEAST_ESS
            and abs(own.sum()) > _CLEAR_Z * np.linalg.norm(own),
            "the scores do not vary, so the interval says nothing": units.rows["score"].nunique() < 2,
            "sessions with no score are left out, which biases it if the model causes that": row["missing"] > 0,
        }
        doubts.append(
            [Diagnostic(code, reason) for code, (reason, holds) in zip(codes, reasons.items(), strict=True) if holds]
        )
    return doubts


def _notes(found: Sessions, units: Units, reference: list[int], sticky: bool) -> list[str]:
    against = "all the models" if len(reference) == len(units.models) else listed([units.models[k] for k in reference])
    notes = [f"net is a model's {found.score} less the mean of {against}, on the same work. average is its plain mean."]
    if units.randomized:
        notes.append("Models were drawn at random, and the estimate is doubly robust with the logged propensities.")
    else:
        notes.append(
            "OBSERVATIONAL: there are no propensities. It is adjusted for task type alone, and is not causal if "
            "models met different work in any other way."
        )
    by, count = cluster_column(units.rows), int(units.cluster.max()) + 1
    notes.append(f"95% intervals are clustered by {by} ({count:,} clusters). Rank ranges hold together.")
    if count < TUNING.few_clusters:
        warn(
            Code.FEW_CLUSTERS,
            f"Only {count} {by}s to cluster by; under {TUNING.few_clusters}, intervals may be too narrow.",
        )
    if sticky:
        notes.append(
            "Users keep their model, so their sessions are averaged, under the first one's time and task type."
        )
    if partial := [
        model
        for model, offered in zip(units.models, units.available.T, strict=True)
        if offered.sum() < units.available.any(axis=1).sum()
    ]:
        notes.append(f"{listed(partial)} could not always be drawn. Two models are compared only where both could.")
    return notes
