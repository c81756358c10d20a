"""Tables of late outcomes: reading one, and recording it in a trial's file, or in a folder of them."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ope.errors import LogError, listed, shown
from ope.files.names import normalised
from ope.files.reading import read_table
from ope.log.columns import in_family, rename_columns
from ope.log.live.schema import databases_among
from ope.log.parsing import Parser
from stepin.live import store
from stepin.live.assignment import uniform
from stepin.live.database import Database
from stepin.live.outcomes import record_outcomes
from stepin.live.regimes import assign_regime

COUNTS = ("recorded", "unchanged", "empty", "added")
_TOTALS_ROW = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average)\W*$")


class OutcomeRow(NamedTuple):
    """One episode's outcomes, by their column names. `place` says where the row came from, for messages."""

    place: str
    episode: str
    attempt: int | None
    task: str | None
    outcomes: dict[str, float]


Outcomes = Sequence[OutcomeRow]


def read_outcomes(path: Path, mapping: Mapping[str, str], encoding: str | None) -> Outcomes:
    """Return each row of a table, with the outcomes that are not empty."""
    expected = {"episode", "outcome", *map(normalised, mapping)}
    table = rename_columns(read_table(path, lambda name: normalised(name) in expected, encoding=encoding), mapping)
    parser = Parser(table)
    parser.require("episode", "says which episode each outcome belongs to")
    values = {name: parser.numbers(name) for name in table.cells if in_family(name, "outcome")}
    if not values:
        parser.require("outcome", "holds each episode's result")
    ids = parser.labels("episode")
    table.refuse(ids.isna().to_numpy(), "episode is empty. Give every row the id of its episode.")
    attempt_column = next((name for name in table.cells if normalised(name) == "attempt"), None)
    attempts = parser.numbers(attempt_column) if attempt_column else np.full(len(ids), np.nan)
    table.refuse((attempts % 1 > 0) | (attempts < 0) | (attempts > 2**31), "attempt is not a whole number. Correct it.")
    tasks = parser.labels("task") if "task" in table.cells else [None] * len(ids)
    rows = []
    for row, (id, attempt, task) in enumerate(zip(ids, attempts, tasks, strict=True)):
        outcomes = {name: float(column[row]) for name, column in values.items() if not np.isnan(column[row])}
        attempt, task = None if np.isnan(attempt) else int(attempt), None if pd.isna(task) else task
        rows.append(OutcomeRow(table.place(row), id, attempt, task, outcomes))
    return rows


def record_table(rows: Outcomes, adding: bool, connection: store.Connection) -> dict[str, int]:
    """Store the outcomes, and return the `COUNTS` of rows. If any row is at fault this raises, and so stores none.

    With `adding`, an id that the trial has not seen is added as an episode that made no calls.
    """
    counts, added = dict.fromkeys(COUNTS, 0), []
    for place, id, attempt, task, outcomes in rows:
        if not outcomes:
            counts["empty"] += 1
            continue
        if (episode := store.find_episode(connection, id, attempt)) is None:
            if not adding:
                which = "" if attempt is None else f" with attempt {attempt}"
                raise LogError(f"{place}: has no episode {shown(id)}{which}. Check the id.")
            if _TOTALS_ROW.match(id):
                raise LogError(f"{place}: looks like a row of totals. Remove it. Nothing was recorded.")
            episode = _add_empty_episode(connection, id, 1 if attempt is None else attempt, task)
            added.append(id)
        try:
            counts["recorded" if record_outcomes(connection, episode, outcomes) else "unchanged"] += 1
        except LogError as cause:
            raise LogError(f"{place}: {cause} Nothing was recorded.") from None
    # If no id matches while episodes still lack outcomes, the ids are probably misspelled (007 as 7, say).
    if len(added) == len(rows) - counts["empty"] > 1 and store.any_episode_lacks_outcomes(connection):
        raise LogError(
            f"{rows[0].place.partition(', data row')[0]}: none of its episodes ({listed(added, 3)}) is in the trial, "
            "so nothing was recorded. Check that the ids are spelled as the trial has them."
        )
    return counts | {"added": len(added)}


def record_in_folder(folder: Path, rows: Outcomes) -> dict[str, int]:
    """Store each row in the one trial of the folder that has its episode. Nothing is stored if any row is at fault."""
    if not (paths := databases_among(folder.iterdir())):
        raise LogError(f"{folder}: holds no trial. Name a trial's database, or the folder that they are in.")
    with ExitStack() as stack:
        databases = [stack.enter_context(closing(Database(path))) for path in paths]
        held = {each: each.read(partial(_rows_held, rows)) for each in databases}
        for number, row in enumerate(rows):
            if row.outcomes and len(homes := [each.path.name for each in databases if number in held[each]]) != 1:
                where = f"in {listed(homes)}" if homes else f"in none of the trials in {folder}"
                raise LogError(
                    f"{row.place}: episode {shown(row.episode)} is {where}, so nothing was recorded. Check the id, or "
                    "name the one file that it belongs to."
                )
        own = {each: [rows[number] for number in sorted(held[each])] for each in databases}
        for database in databases:  # No transaction spans the files, so each is tried before any is changed.
            with suppress(_Undone):
                database.write(partial(_try_table, own[database]))
        counts = Counter({"empty": sum(not row.outcomes for row in rows)})
        for database in databases:
            counts.update(database.write(partial(record_table, own[database], False)))
    return {name: counts[name] for name in COUNTS}


class _Undone(Exception):
    """Ends a job so that its changes are rolled back."""


def _try_table(rows: Outcomes, connection: store.Connection) -> None:
    record_table(rows, False, connection)
    raise _Undone


def _rows_held(rows: Iterable[OutcomeRow], connection: store.Connection) -> set[int]:
    return {
        k for k, row in enumerate(rows) if row.outcomes and store.find_episode(connection, row.episode, row.attempt)
    }


def _add_empty_episode(connection: store.Connection, id: str, attempt: int, task: str | None) -> store.Row:
    """Insert and return a closed episode with no calls, in the phase of the latest episode."""
    if (latest := store.latest_episode(connection)) is None:
        raise LogError("The trial has no episodes yet. Run it before recording outcomes.")
    row = store.add_episode(
        connection,
        id=id,
        attempt=attempt,
        task=task,
        phase=latest["phase"],
        enrolled=True,
        started=time.time(),
        state="closed",
        replay_order=uniform("replay", id, attempt),
    )
    # No regime could have changed an episode with no calls, so a draw made now is as good as one made at its start.
    assign_regime(connection, row, seed=None, alone=True)
    return row
