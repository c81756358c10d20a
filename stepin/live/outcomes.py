"""Recording episodes' outcomes."""

import json
import math
from typing import Any

from ope.errors import InputError, LogError, shown
from ope.files.names import normalised
from ope.log.columns import in_family
from stepin.live import store
from stepin.live.database import Database


def as_text(value: object) -> str:
    """Return an id or a task as text that SQLite can store."""
    return str(value).strip().encode(errors="replace").decode()


def episode_id(value: object) -> str:
    if not (text := as_text(value)):
        raise InputError("An episode's id is empty. Give it some text or a number, or leave it out.")
    return text


def outcome_columns(outcome: Any = None, **others: Any) -> dict[str, float]:
    """Return the checked outcomes by their column names, such as `outcome_safe` for `safe`. None is left out."""
    columns: dict[str, float] = {}
    for name, value in [("outcome", outcome), *((normalised(name), value) for name, value in others.items())]:
        if value is None:
            continue
        if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
            raise InputError(f"{name} is {shown(value)}, but must be a finite number. Leave it out if it is unknown.")
        column = name if in_family(name, "outcome") else f"outcome_{name}"
        if columns.setdefault(column, float(value)) != float(value):
            raise InputError(f"{column} is given twice, under two spellings, with different values. Keep one.")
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
