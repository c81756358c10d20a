"""An arena's rows, one per session, from a TABLE, from transcripts, or from a server's store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, choices, shown, warn
from ope.files.cells import as_text
from ope.files.names import find_name, normalised
from ope.files.parquet import is_parquet
from ope.files.reading import from_frame, read_table
from ope.files.table import Table
from ope.files.times import as_times
from ope.log.columns import with_our_names
from ope.log.live.schema import is_database
from ope.log.parsing import Parser
from stepin.arena.dimensions import DIMENSIONS
from stepin.arena.scoring import ABOUT, Scored, score_sessions
from stepin.arena.store import stored_sessions
from stepin.signals.feedback import Feedback
from stepin.signals.labels import read_labels
from stepin.traces.importing import Files, batches_of, paths_of
from stepin.traces.reading import is_trace
from stepin.traces.records import records
from stepin.traces.session import LABELS
from stepin.traces.table import is_transcripts

_DATES_FROM = 1e8  # a number of seconds above this is taken for a date, in 1973 or later


@dataclass(frozen=True)
class Sessions:
    source: str
    rows: pd.DataFrame  # ABOUT, `score`, and any DIMENSIONS
    score: str  # what the score is
    agreement: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()

    @property
    def has_dates(self) -> bool:
        return bool(self.rows["time"].min() > _DATES_FROM)


def read_sessions(
    source: Files | pd.DataFrame,
    score: str | None,
    mapping: Mapping[str, str],
    weights: dict[str, float],
    rules: Path | None,
    labels: Path | None,
) -> Sessions:
    paths = [] if isinstance(source, pd.DataFrame) else paths_of(source)
    name = str(paths[0]) if len(paths) == 1 else f"{len(paths)} files"
    if len(paths) > 1 or (paths and not is_database(paths[0]) and _holds_transcripts(paths[0])):
        return _from_scores(
            name,
            score_sessions(batches_of(paths), Feedback(rules), read_labels(labels) if labels else None),
            score,
            weights,
        )
    if rules or labels:
        raise InputError("--rules and --labels need transcripts, and this is a table of scores. Leave them out.")
    if paths and is_database(paths[0]):
        return _from_scores(name, Scored(stored_sessions(paths[0]), None, ()), score, weights)
    expected = {"session", "model", "score", *map(normalised, mapping)}
    table = (
        read_table(paths[0], lambda each: normalised(each) in expected) if paths else from_frame("DataFrame", source)
    )
    return _from_table(with_our_names(table, mapping), score, weights)


def _holds_transcripts(path: Path) -> bool:
    if is_transcripts(path):
        return True
    if is_parquet(path):
        return False
    first = [record.value for record, _ in zip(records(path, lambda *_: None), range(5), strict=False)]
    return any(map(is_trace, first)) and not any(
        isinstance(each, dict) and {"score", "session"} <= each.keys() and "messages" not in each for each in first
    )


def _from_scores(source: str, scored: Scored, score: str | None, weights: dict[str, float]) -> Sessions:
    rows, name = scored.rows, score and find_name(score, ("score", *DIMENSIONS))
    if score and not name:
        raise InputError(f"There is no dimension {shown(score)}. {choices(score, ('score', *DIMENSIONS))}")
    if rows.empty:
        raise InputError(f"{source}: has no sessions yet. Add some.")
    weighted = rows[list(weights)] @ pd.Series(weights)
    rows = rows.assign(
        score=rows[name] if name in DIMENSIONS else rows["score"].fillna(weighted) if "score" in rows else weighted
    )
    for column in ("model", "propensity"):
        if (lacking := rows[column].isna()).any() and not lacking.all():
            warn(
                Code.INCOMPLETE_SESSIONS,
                f"{source}: {lacking.sum():,} sessions have no {column} while others have one, so they are left out.",
            )
            rows = rows[~lacking]
    if rows["model"].isna().all():
        raise InputError(f"{source}: no session says which model it had. For traces of one model, use stepin describe.")
    if (rows["score"] == 0).all():
        warn(
            Code.CONSTANT_OUTCOME,
            f"{source}: no session has an outcome above 0 or a user's confirmation, so every score is 0.",
        )
    return Sessions(source, rows, name or "score", scored.agreement, scored.notes)


def _from_table(table: Table, score: str | None, weights: dict[str, float]) -> Sessions:
    spelled = {
        found: name for name in (*ABOUT, "score", *DIMENSIONS) if (found := find_name(name, table.cells.columns))
    }
    parser = Parser(table := replace(table, cells=table.cells.rename(columns=spelled)))
    cells = table.cells
    parser.require("model", "says which model served each session")
    rows = pd.DataFrame(
        {name: parser.labels(name).astype("str") if name in cells else None for name in ("session", *LABELS)},
        cells.index,
    )
    table.refuse(rows["model"].isna().to_numpy(), "model is empty. Name the model of every session.")
    repeated = (rows["session"].duplicated() & rows["session"].notna()).to_numpy()
    table.refuse(
        repeated, lambda row: f"session {parser.cell('session', row)} is here twice. Keep one row per session."
    )
    for name in ("propensity", "cost", *(name for name in DIMENSIONS if name in cells)):
        rows[name] = parser.numbers(name) if name in cells else np.nan
    table.refuse(
        rows["propensity"].notna().any() & ~((rows["propensity"] > 0) & (rows["propensity"] <= 1)).to_numpy(),
        lambda row: (
            f"propensity is {parser.cell('propensity', row)}. Log the chance, above 0 and up to 1, that this session's "
            "model had of being drawn. It is never guessed; without the column, the result is observational."
        ),
    )
    rows["time"] = _times(parser) if "time" in cells else np.nan
    if score is None and "score" not in cells and all(name in rows for name in weights if weights[name]):
        return Sessions(
            table.source, rows.assign(score=sum(rows[name] * w for name, w in weights.items() if w)), "score"
        )
    if (column := find_name(score or "score", cells.columns)) is None:
        fix = f"Name it with --score COLUMN. {choices(score or 'score', cells.columns)}"
        raise InputError(f"{table.source}: has no column {shown(score or 'score')}. {fix}")
    return Sessions(table.source, rows.assign(score=parser.numbers(column)), column)


def _times(parser: Parser) -> np.ndarray:
    times, given = as_times(parser.cells["time"]), bool((as_text(parser.cells["time"]) != "").any())
    parser.table.refuse(
        ~np.isfinite(times.values) & given, lambda row: f"time is {parser.cell('time', row)}. {times.fix}"
    )
    return times.values
