"""The tables of a live trial's SQLite file. stepin.live writes them."""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ope.errors import LogError, too_new

_MAGIC = b"SQLite format 3\0"


@dataclass(frozen=True)
class Format:
    """One kind of stepin database, with the `version` in which this release creates it."""

    name: str
    application_id: int
    version: int
    statements: tuple[str, ...]  # the SQL that creates a new file, which may use the parameters :id and :place
    upgrades: tuple[tuple[str, ...], ...] = ()  # the SQL that takes a file from `version` to each later one in turn

    @property
    def latest(self) -> int:
        """The highest version that this release can read and write."""
        return self.version + len(self.upgrades)

    def check(self, connection: sqlite3.Connection, path: Path) -> None:
        """Raise LogError unless the database is of this kind, in a version that this release can read."""
        if connection.execute("PRAGMA application_id").fetchone()[0] != self.application_id:
            raise LogError(f"{path}: is a database, but not that of a stepin {self.name}. Name another file.")
        if (version := version_of(connection)) > self.latest:
            raise LogError(f"{path}: {too_new(version, self.latest)}")

    def upgrade(self, connection: sqlite3.Connection, least: int) -> None:
        """Bring the database to at least this version, as part of the transaction that is open."""
        for version in range(version_of(connection), least):
            for statement in self.upgrades[version - self.version]:
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {version + 1}")


def version_of(connection: sqlite3.Connection) -> int:
    """Return the version of the database's format."""
    return connection.execute("PRAGMA user_version").fetchone()[0]


# Times are seconds since 1970. Everything in the columns marked JSON has been through redaction.
_STATEMENTS = (
    """CREATE TABLE trial (
        id TEXT NOT NULL,
        place TEXT NOT NULL,  -- a hash of where the file was created, which enters the seed of every draw
        strays INTEGER NOT NULL DEFAULT 0  -- the number of calls made outside any episode
    )""",
    "INSERT INTO trial (id, place) VALUES (:id, :place)",
    "CREATE TABLE phases (name TEXT PRIMARY KEY, config TEXT NOT NULL /* JSON */)",
    """CREATE TABLE exposure (
        plan TEXT PRIMARY KEY,  -- the plan's hash, or '' if there is no plan
        episodes INTEGER NOT NULL DEFAULT 0,
        reviews INTEGER NOT NULL DEFAULT 0,
        next_look INTEGER NOT NULL DEFAULT 0,  -- the count of episodes at which stop conditions are next tested
        stopped TEXT  -- the reason, if the trial has stopped
    )""",
    """CREATE TABLE episodes (
        number INTEGER PRIMARY KEY,  -- in the order in which episodes started
        id TEXT NOT NULL,
        attempt INTEGER NOT NULL,
        task TEXT,
        phase TEXT NOT NULL,
        enrolled INTEGER NOT NULL,  -- 0 if it began after the trial had stopped
        started REAL NOT NULL,
        deadline REAL,
        state TEXT NOT NULL,  -- open, closed or crashed
        host TEXT,
        pid INTEGER,  -- of the process that last opened the episode
        unlogged INTEGER NOT NULL DEFAULT 0,  -- decisions made while the file could not be written
        replay_order REAL NOT NULL,
        replayed INTEGER NOT NULL DEFAULT 0,
        outcomes TEXT,  -- JSON
        UNIQUE (id, attempt)
    )""",
    """CREATE TABLE decisions (
        episode INTEGER NOT NULL,
        step INTEGER NOT NULL,
        key TEXT,
        signature TEXT NOT NULL,  -- a hash of the redacted calls
        eligible INTEGER NOT NULL,
        arm INTEGER NOT NULL,
        lasting INTEGER NOT NULL DEFAULT 0,  -- 1 if the verdict blocks these calls for the rest of the episode
        error INTEGER,
        recorded_before INTEGER,  -- the first step that could know the result
        settled_before INTEGER,  -- the first step that could know the verdict
        made REAL NOT NULL,
        proximal REAL,
        reason TEXT NOT NULL,  -- why it was eligible, or not
        chances TEXT NOT NULL,  -- JSON: the probability of each arm
        features TEXT NOT NULL,  -- JSON
        review TEXT,  -- JSON: kind, status, message, arguments, rest_of_episode and costs
        calls TEXT NOT NULL,  -- JSON
        result TEXT,  -- JSON
        context TEXT NOT NULL,  -- JSON
        UNIQUE (episode, step)
    )""",
    "CREATE UNIQUE INDEX keys ON decisions (episode, key) WHERE key IS NOT NULL",
    """CREATE TABLE shadows (
        episode INTEGER NOT NULL,
        step INTEGER NOT NULL,
        arm INTEGER NOT NULL,
        review TEXT NOT NULL,  -- JSON
        UNIQUE (episode, step, arm)
    )""",
)
# Version 2 adds regimes and named arms. A file is upgraded only when an episode first has either. From then on,
# releases that would misread its rows refuse it, and until then they can share it.
REGIMES_VERSION = 2
_ADD_REGIMES = (
    """CREATE TABLE blocks (
        task TEXT NOT NULL,  -- '' for the episodes that have no task
        number INTEGER NOT NULL,  -- counts from 0 within the task, across all phases
        phase TEXT NOT NULL,
        pending TEXT NOT NULL,  -- JSON: the regimes of the block's episodes that have yet to start, in order
        PRIMARY KEY (task, number)
    )""",
    "CREATE UNIQUE INDEX unfilled_blocks ON blocks (task, phase) WHERE pending != '[]'",
    """CREATE TABLE regimes (
        episode INTEGER PRIMARY KEY,
        regime INTEGER NOT NULL,  -- an index into the lists under "design" in its phase's config
        block INTEGER NOT NULL
    )""",
    """CREATE TABLE regime_probabilities (
        episode INTEGER NOT NULL,
        step INTEGER NOT NULL,
        probabilities TEXT NOT NULL,  -- JSON: each regime's probability of each arm, at an eligible decision
        UNIQUE (episode, step)
    )""",
)
# Version 3 adds the running totals with which stop conditions are tested. A file is upgraded at its first such test.
# They only summarize the other tables, so no analysis reads them.
STOPS_VERSION = 3
_ADD_STOPS = (
    "CREATE TABLE stop_totals (plan TEXT PRIMARY KEY, totals TEXT NOT NULL /* JSON */)",
    """CREATE TABLE stop_clusters (
        plan TEXT NOT NULL,
        result TEXT NOT NULL,  -- as the plan names it
        cluster TEXT NOT NULL,
        episodes INTEGER NOT NULL,
        total REAL NOT NULL,
        PRIMARY KEY (plan, result, cluster)
    )""",
    """CREATE TABLE stop_episodes (
        episode INTEGER PRIMARY KEY,
        plan TEXT NOT NULL,
        counted TEXT NOT NULL,  -- JSON: what the episode has added to the totals
        recount REAL  -- its place in the queue of episodes to look at again, if it is in that
    )""",
    "CREATE INDEX recounts ON stop_episodes (plan, recount) WHERE recount IS NOT NULL",
    """CREATE TRIGGER recount_new_outcomes AFTER UPDATE OF outcomes ON episodes BEGIN
        UPDATE stop_episodes SET recount = 0 WHERE episode = new.number;
    END""",
)
TRIAL = Format("trial", 0x53747049, 1, _STATEMENTS, (_ADD_REGIMES, _ADD_STOPS))  # "StpI"


def is_database(path: Path) -> bool:
    """Return whether `path` is an SQLite file."""
    # Closing any handle on a file drops all of this process's locks on it, so a file that may be in use is not opened.
    if Path(f"{path.resolve()}-wal").exists():
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def databases_among(paths: Iterable[Path]) -> list[Path]:
    """Return the SQLite files, in order. Their -wal and -shm files are not opened, which would drop their locks."""
    return [each for each in sorted(paths) if not each.name.endswith(("-wal", "-shm")) and is_database(each)]
