"""Recording how episodes ended, at once or later."""

import json
import math
import re
import sqlite3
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
from ope.log.columns import in_family, with_our_names
from ope.log.parsing import Parser
from stepin.live.assignment import uniform
from stepin.live.store import Store

_SUMMARY = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average)\W*$")


def outcomes_from(outcome: Any, others: Mapping[str, Any]) -> dict[str, float]:
    """By their columns' names. None is no outcome."""
    named = {"outcome": outcome} | {normalised(name): value for name, value in others.items()}
    outcomes = {}
    for name, value in named.items():
        if value is not None:
            if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
                raise InputError(
                    f"{name} is {shown(value)}, but must be a finite number. Leave it out if it is unknown."
                )
            outcomes[name if in_family(name, "outcome") else f"outcome_{name}"] = float(value)
    return outcomes


def declare_lower_is_better(connection: sqlite3.Connection, names: frozenset[str]) -> None:
    """Add the names to "lower_is_better" in the stored configuration of every phase. No phase changes its name."""
    for phase, text in connection.execute("SELECT name, config FROM phases").fetchall() if names else ():
        config = json.loads(text)
        config["lower_is_better"] = sorted(names.union(config.get("lower_is_better", ())))
        connection.execute("UPDATE phases SET config = ? WHERE name = ?", (json.dumps(config, sort_keys=True), phase))


def find_episode(connection: sqlite3.Connection, name: str, attempt: int | None) -> sqlite3.Row | None:
    """That attempt, or the latest."""
    query = "SELECT * FROM episodes WHERE id = ? AND attempt = coalesce(?, attempt) ORDER BY attempt DESC LIMIT 1"
    return connection.execute(query, (name, attempt)).fetchone()


def record_outcomes(connection: sqlite3.Connection, episode: sqlite3.Row, outcomes: dict[str, float]) -> bool:
    """Whether any was new. The same one again is harmless."""
    known = json.loads(episode["outcomes"] or "{}")
    for name, value in outcomes.items():
        if known.get(name, value) != value:
            raise LogError(
                f"Episode {shown(episode['id'])} already has the {name} {known[name]:g}, and is now given {value:g}. "
                f"If it was run again, log that as attempt {episode['attempt'] + 1}."
            )
    if outcomes:
        connection.execute(
            "UPDATE episodes SET outcomes = ? WHERE number = ?", (json.dumps(known | outcomes), episode["number"])
        )
    return bool(outcomes.keys() - known.keys())


def finish_episode(store: Store, name: str, attempt: int | None, outcomes: dict[str, float]) -> bool:
    with store.transaction() as connection:
        if (episode := find_episode(connection, name, attempt)) is None:
            which = "" if attempt is None else f" with attempt {attempt}"
            raise LogError(f"{store.path}: has no episode {shown(name)}{which}. Check the id.")
        return record_outcomes(connection, episode, outcomes)


def finish_from_file(store: Store, path: Path, mapping: Mapping[str, str]) -> dict[str, int]:
    """All of the file or none of it. An id that the trial has not seen is an episode that made no call."""
    expected = {"episode", "outcome", *map(normalised, mapping)}
    parser = Parser(table := with_our_names(read_table(path, lambda name: normalised(name) in expected), mapping))
    parser.require("episode", "says which episode each outcome belongs to")
    columns = [name for name in table.cells if in_family(name, "outcome")]
    if not columns:
        parser.require("outcome", "holds each episode's result")
    ids, values = parser.labels("episode"), {name: parser.numbers(name) for name in columns}
    table.refuse(ids.isna().to_numpy(), "episode is empty. Give every row the id of its episode.")
    numbered = next((name for name in table.cells if normalised(name) == "attempt"), None)
    attempts = parser.numbers(numbered) if numbered else np.full(len(ids), np.nan)
    table.refuse((attempts % 1 > 0) | (attempts < 0) | (attempts > 2**31), "attempt is not a whole number. Correct it.")
    tasks = parser.labels("task") if "task" in table.cells else pd.Series([None] * len(ids))
    counts, added = {"recorded": 0, "unchanged": 0, "empty": 0}, []
    with store.transaction() as connection:
        for row, (name, task, number) in enumerate(zip(ids, tasks, attempts, strict=True)):
            attempt = None if np.isnan(number) else int(number)
            outcomes = {column: float(each[row]) for column, each in values.items() if not np.isnan(each[row])}
            episode = find_episode(connection, name, attempt)
            if episode is None and outcomes:
                if _SUMMARY.match(name):
                    raise LogError(f"{table.place(row)}: looks like a row of totals. Remove it. Nothing was recorded.")
                episode = _without_calls(
                    connection, name, 1 if attempt is None else attempt, None if pd.isna(task) else task
                )
                added.append(name)
            try:
                new = episode is not None and record_outcomes(connection, episode, outcomes)
            except LogError as cause:
                raise LogError(f"{table.place(row)}: {cause} Nothing was recorded.") from None
            counts["recorded" if new else "unchanged" if outcomes else "empty"] += 1
        if added and len(added) == len(ids) - counts["empty"] > 1 and _awaits_outcomes(connection):
            raise LogError(
                f"{path}: none of its episodes ({listed(added, 3)}) is in {store.path.name}, so nothing was recorded. "
                "Check that the ids are spelled as the trial has them."
            )
    if added:
        warn(
            Code.UNKNOWN_EPISODES,
            f"{len(added):,} episodes ({listed(added, 3)}) were not in the trial, and are added with no calls.",
        )
    return counts | {"added": len(added)}


def _awaits_outcomes(connection: sqlite3.Connection) -> bool:
    return connection.execute("SELECT 1 FROM episodes WHERE outcomes IS NULL").fetchone() is not None


def _without_calls(connection: sqlite3.Connection, name: str, attempt: int, task: str | None) -> sqlite3.Row:
    row = connection.execute(
        "INSERT INTO episodes (id, attempt, task, phase, enrolled, started, state, replay_order) "
        "SELECT ?, ?, ?, phase, 1, ?, 'closed', ? FROM episodes ORDER BY number DESC LIMIT 1 RETURNING *",
        (name, attempt, task, time.time(), uniform("replay", name, attempt)),
    ).fetchone()
    if row is None:
        raise LogError("The trial has no episodes yet. Run it before recording outcomes.")
    return row
