"""One consistent view of a live trial's file, which others may be writing."""

import json
import os
import socket
import sqlite3
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ope.errors import LogError
from ope.log.live.schema import TRIAL

_LONGEST_RUN = 86_400  # seconds; an open episode with no deadline has crashed by then
_DECISION = "episode, step, eligible, arm, error, proximal, reason, chances, features, review"

Record = dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    path: Path
    trial: Record
    phases: dict[str, Record]
    stopped: list[str]
    episodes: list[Record]  # each with its `decisions`, and those with their `shadows` by arm


def snapshot(path: Path) -> Snapshot:
    # SQLite keeps an index beside the file. Where it cannot, and has none, nobody is writing.
    frozen = not os.access(path.resolve().parent, os.W_OK) and not Path(f"{path.resolve()}-wal").exists()
    address = f"{path.resolve().as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
    try:
        with closing(sqlite3.connect(address, uri=True, timeout=30, isolation_level=None)) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA query_only = 1")
            connection.execute("BEGIN")
            TRIAL.check(connection, path)
            return _read(connection, path)
    except LogError:
        raise
    except (sqlite3.Error, ValueError, KeyError, TypeError) as cause:
        raise LogError(
            f"{path}: cannot be read as a trial ({cause}). If it was copied while in use, copy it again with its "
            "-wal file, or with sqlite3's .backup."
        ) from None


def _read(connection: sqlite3.Connection, path: Path) -> Snapshot:
    def select(query: str, *parsed: str) -> list[Record]:
        rows = map(dict, connection.execute(f"SELECT {query}"))
        return [row | {name: row[name] and json.loads(row[name]) for name in parsed} for row in rows]

    shadows: dict[tuple[int, int], dict[int, Record]] = defaultdict(dict)
    for row in select("* FROM shadows", "review"):
        shadows[row["episode"], row["step"]][row["arm"]] = row["review"]
    decisions = defaultdict(list)
    for row in select(f"{_DECISION} FROM decisions ORDER BY episode, step", "chances", "features", "review"):
        decisions[row["episode"]].append(row | {"shadows": shadows.get((row["episode"], row["step"]), {})})
    episodes = [
        row | {"state": _state(row), "decisions": decisions[row["number"]]}
        for row in select("* FROM episodes ORDER BY number", "outcomes")
    ]
    phases = {row["name"]: row["config"] for row in select("* FROM phases", "config")}
    stopped = [row["stopped"] for row in select("stopped FROM exposure WHERE stopped IS NOT NULL")]
    (trial,) = select("* FROM trial")
    return Snapshot(path, trial, phases, stopped, episodes)


def _state(episode: Record) -> str:
    """finished, running, crashed, or abandoned without an outcome."""
    if episode["outcomes"]:
        return "finished"
    if episode["state"] == "crashed":
        return "crashed"
    if episode["deadline"] is not None and time.time() < episode["deadline"]:
        return "running"
    if episode["state"] == "closed":
        return "abandoned"
    if episode["host"] == socket.gethostname() and not _alive(episode["pid"]):
        return "crashed"
    if episode["deadline"] is not None:
        return "abandoned"
    return "running" if time.time() < episode["started"] + _LONGEST_RUN else "crashed"


def _alive(pid: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere, this would end the process
            os.kill(pid, 0)
    except OSError as cause:
        return not isinstance(cause, ProcessLookupError)
    return True


def lacking_shadows(decision: Record) -> list[int]:
    """The arms whose reviewers could have been drawn, and have not been heard."""
    chances = decision["chances"]
    if not decision["eligible"] or max(chances) == 1:
        return []
    heard = {decision["arm"], *decision["shadows"]}
    return [arm for arm in range(1, len(chances)) if chances[arm] > 0 and arm not in heard]
