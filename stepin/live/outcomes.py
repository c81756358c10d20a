"""Recording episodes' outcomes, one at a time or from a file."""

import json
import math
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ope.diagnostics import Code
from ope.errors import InputError, LogError, listed, shown, warn
from ope.files.names import normalised
from ope.files.reading import read_table
from ope.files.table import Table
from ope.log.columns import in_family, rename_columns
from ope.log.parsing import Parser
from stepin.live import store
from stepin.live.assignment import uniform
from stepin.live.database import Database
from stepin.live.regimes import assign_regime

_TOTALS_ROW = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average)\W*$")


def as_text(value: object) -> str:
    """Return an id or a task as text that SQLite can store."""
    return str(value).strip().encode(errors="replace").decode()


def episode_id(value: object) -> str:
    if not (text := as_text(value)):
        raise InputError("An episode's id is empty. Give it some text or a number, or leave it out.")
    return text


def outcome_columns(outcome: Any = None, **others: Any) -> dict[str, float]:
    """Return the checked outcomes by their column names, such as `outcome_safe` for `safe`. None is left out."""
    columns = {}
    for name, value in ({"outcome": outcome} | {normalised(name): value for name, value in others.items()}).items():
        if value is None:
            continue
        if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
            raise InputError(f"{name} is {shown(value)}, but must be a finite number. Leave it out if it is unknown.")
        columns[name if in_family(name, "outcome") else f"outcome_{name}"] = float(value)
    return columns


def record_outcomes(connection: store.Connection, episode: store.Row, outcomes: dict[str, float]) -> bool:
    """Store outcomes, and return whether any was new. Repeating a value is harmless, but changing one raises."""
    known = json.loads(episode["outcomes"] or "{}")
    if name := next((name for name, value in outcomes.items() if known.get(name, value) != value), None):
        raise LogError(
            f"Episode {shown(episode['id'])} already has the {name} {known[name]:g}, and is now given "
            f"{outcomes[name]:g}. If it was run again, log that as attempt {episode['attempt'] + 1}."
        )
    if outcomes:
        store.set_outcomes(connection, episode["number"], known | outcomes)
    return bool(outcomes.keys() - known.keys())


def finish_episode(database: Database, id: str, attempt: int | None, outcomes: dict[str, float]) -> bool:
    """Store the outcomes of one episode that is already in the file, and return whether any was new."""

    def finish(connection: store.Connection) -> bool:
        if (episode := store.find_episode(connection, id, attempt)) is None:
            which = "" if attempt is None else f" with attempt {attempt}"
            raise LogError(f"{database.path}: has no episode {shown(id)}{which}. Check the id.")
        return record_outcomes(connection, episode, outcomes)

    return database.write(finish)


def finish_from_file(
    database: Database, path: Path, mapping: Mapping[str, str], encoding: str | None
) -> dict[str, int]:
    """Store a table of outcomes: all of it, or none of it if any row is at fault.

    An id that the trial has not seen is added as an episode that made no calls. Returns how many rows were `recorded`,
    `unchanged` and `empty`, and how many episodes were `added`.
    """
    expected = {"episode", "outcome", *map(normalised, mapping)}
    table = rename_columns(read_table(path, lambda name: normalised(name) in expected, encoding=encoding), mapping)
    counts = {"recorded": 0, "unchanged": 0, "empty": 0}
    added = []
    rows = _parse_outcomes(table)

    def finish_all(connection: store.Connection) -> None:
        for row, (id, attempt, task, outcomes) in enumerate(rows):
            if not outcomes:
                counts["empty"] += 1
                continue
            if (episode := store.find_episode(connection, id, attempt)) is None:
                if _TOTALS_ROW.match(id):
                    raise LogError(f"{table.place(row)}: looks like a row of totals. Remove it. Nothing was recorded.")
                episode = _add_empty_episode(connection, id, 1 if attempt is None else attempt, task)
                added.append(id)
            try:
                counts["recorded" if record_outcomes(connection, episode, outcomes) else "unchanged"] += 1
            except LogError as cause:
                raise LogError(f"{table.place(row)}: {cause} Nothing was recorded.") from None
        # If no id matches while episodes still lack outcomes, the ids are probably misspelled (007 as 7, say).
        no_id_matches = len(added) == len(rows) - counts["empty"] > 1
        if no_id_matches and store.any_episode_lacks_outcomes(connection):
            raise LogError(
                f"{path}: none of its episodes ({listed(added, 3)}) is in {database.path.name}, so nothing was "
                "recorded. Check that the ids are spelled as the trial has them."
            )

    database.write(finish_all)
    if added:
        message = f"{len(added):,} episodes ({listed(added, 3)}) were not in the trial, and are added with no calls."
        warn(Code.UNKNOWN_EPISODES, message)
    return counts | {"added": len(added)}


def _parse_outcomes(table: Table) -> list[tuple[str, int | None, str | None, dict[str, float]]]:
    """Return each row's episode id, attempt, task and non-empty outcomes."""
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
        rows.append((id, None if np.isnan(attempt) else int(attempt), None if pd.isna(task) else task, outcomes))
    return rows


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
