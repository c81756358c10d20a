"""An arena's SQLite file: who was given which model, and the sessions that followed."""

import hashlib
import json
import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path

import pandas as pd

from ope.errors import InputError, shown
from ope.log.live.schema import Format
from stepin.arena.dimensions import DIMENSIONS
from stepin.arena.scoring import ABOUT, score_sessions
from stepin.live.assignment import drawn, uniform
from stepin.live.store import Store
from stepin.signals.feedback import Feedback
from stepin.traces.anonymizing import anonymized, hashed
from stepin.traces.session import Session

_COLUMNS = (*ABOUT, "score", *DIMENSIONS)
ARENA = Format(
    "arena",
    0x53747041,  # "StpA"
    1,
    (
        "CREATE TABLE arena (key BLOB NOT NULL)",  # for the hashes of user ids, and for draws
        "INSERT INTO arena VALUES (randomblob(32))",
        "CREATE TABLE assignments (user TEXT, model TEXT, propensity REAL, time REAL)",
        "CREATE INDEX by_user ON assignments (user)",
        f"CREATE TABLE sessions ({', '.join(_COLUMNS)}, digest, events, PRIMARY KEY (session))",
    ),
)


class Conflict(InputError):
    """A session is known already, with other content."""


@dataclass(frozen=True)
class Assignment:
    model: str
    propensity: float


class Assigner:
    """Gives each user a model at random, logs the chance that it had, and keeps to it for as long as it is on offer.

    `models` are their names, or a dict of their shares of new users. Many processes may share one file.
    """

    def __init__(self, path: str | PathLike[str], models: Sequence[str] | Mapping[str, float]) -> None:
        shares = dict(models) if isinstance(models, Mapping) else dict.fromkeys(models, 1.0)
        if isinstance(models, str) or not shares or not all(0 < share < math.inf for share in shares.values()):
            raise InputError('Give a list of models, or a share above 0 for each, as in {"old": 3, "new": 1}.')
        self._chances = {model: shares[model] / sum(shares.values()) for model in sorted(shares)}
        self._store = Store(path, ARENA, create=True)

    def assign(self, user: object) -> Assignment:
        with self._store.transaction() as connection:
            name = hashed(str(user).strip(), key := _key(connection))
            earlier = connection.execute(
                "SELECT model, propensity FROM assignments WHERE user = ? ORDER BY rowid", (name,)
            ).fetchall()
            if earlier and earlier[-1]["model"] in self._chances:
                return Assignment(*earlier[-1])
            model = list(self._chances)[drawn(list(self._chances.values()), uniform(key.hex(), name, len(earlier)))]
            connection.execute(
                "INSERT INTO assignments VALUES (?, ?, ?, ?)", (name, model, self._chances[model], time.time())
            )
        return Assignment(model, self._chances[model])

    def close(self) -> None:
        self._store.close()


def add_sessions(store: Store, sessions: list[Session], scores: list[float | None], feedback: Feedback) -> int:
    """All or none. Returns how many were new. One with no propensity takes its user's logged one, if there is one."""
    with store.transaction(write=False) as connection:
        key = _key(connection)
    sessions = anonymized(sessions, key)
    rows, new = score_sessions([sessions], feedback).rows.assign(score=scores), 0
    with store.transaction() as connection:
        for session, score, row in zip(
            sessions, scores, rows.astype(object).where(rows.notna(), None).to_dict("records"), strict=True
        ):
            digest = hashlib.sha256(json.dumps([asdict(session), score]).encode()).hexdigest()
            if known := connection.execute(
                "SELECT digest FROM sessions WHERE session = ?", (session.session,)
            ).fetchone():
                if known["digest"] != digest:
                    raise Conflict(
                        f"Session {shown(session.session)} is known, with other content. Nothing was stored."
                    )
                continue
            query = "SELECT propensity FROM assignments WHERE user = ? AND model = ? ORDER BY rowid DESC"
            logged = connection.execute(query, (session.user, session.model)).fetchone()
            row |= {"propensity": session.propensity or (logged and logged[0]), "time": session.time or time.time()}
            row |= dict.fromkeys(DIMENSIONS) if not session.events and session.outcome is None else {}
            values = (*map(row.get, _COLUMNS), digest, json.dumps(session.events))
            connection.execute(f"INSERT INTO sessions VALUES ({', '.join('?' * len(values))})", values)
            new += 1
    return new


def stored_sessions(path: Path) -> pd.DataFrame:
    with closing(Store(path, ARENA)) as store, store.transaction(write=False) as connection:
        rows = list(map(tuple, connection.execute(f"SELECT {', '.join(_COLUMNS)} FROM sessions")))
    return pd.DataFrame(rows, columns=_COLUMNS).astype(
        dict.fromkeys(("time", "propensity", "cost", "score", *DIMENSIONS), float)
    )


def _key(connection: sqlite3.Connection) -> bytes:
    return connection.execute("SELECT key FROM arena").fetchone()[0]
