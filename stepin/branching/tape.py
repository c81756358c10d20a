"""Writing a branch file. All its SQL is here."""

import json
import threading
import time
from collections.abc import Callable
from sqlite3 import Connection

from ope.errors import InputError, LogError, listed, shown
from ope.log.live.path_episodes import stored_config
from ope.log.live.paths import Record, Root, load_root
from stepin.live.database import Database


def begin(database: Database, config: Record, seed: int) -> int:
    """Store the settings of a new file, or check them against an old one's. Returns the seed that the file has."""

    def work(connection: Connection) -> int:
        if (stored := stored_config(connection)) is None:
            connection.execute("UPDATE trial SET config = ?, seed = ?", (json.dumps(config), seed))
        elif changed := [name for name in config | stored if config.get(name) != stored.get(name)]:
            raise LogError(
                f"{database.path}: was begun with other settings ({listed(changed)}), so it cannot be resumed with "
                "these. Restore them, or name another file."
            )
        return connection.execute("SELECT seed FROM trial").fetchone()[0]

    return database.write(work)


def started_roots(database: Database) -> dict[int, str]:
    """Return the task of each root that has started, by its number, in the order in which they did."""
    query = "SELECT number, task FROM roots ORDER BY position"
    return database.read(lambda connection: dict(map(tuple, connection.execute(query))))


class Tape:
    """One root, and the events that have been added to it but are not yet in the file.

    `on_spending` is called with the costs of each event that has any.

    Attributes:
        errors: Those that making a value has raised in this process, by path, key and number, for replays to raise.
    """

    def __init__(self, database: Database, root: Root, on_spending: Callable[[Record], None]) -> None:
        self.root, self._database, self._on_spending = root, database, on_spending
        self.errors: dict[tuple[int, str | None, int], Exception] = {}
        self._unsaved: list[tuple[int, int, int, str, str]] = []
        self._lock = threading.Lock()  # An agent may call tools from several threads.

    @classmethod
    def open(
        cls, database: Database, number: int, task: str, policies: list[int], on_spending: Callable[[Record], None]
    ) -> "Tape":
        """Load the root, or start it with these policies."""

        def work(connection: Connection) -> Root:
            insert = "INSERT OR IGNORE INTO roots (number, task, started, policies) VALUES (?, ?, ?, ?)"
            connection.execute(insert, (number, task, time.time(), json.dumps(policies)))
            return load_root(
                connection, connection.execute("SELECT * FROM roots WHERE number = ?", (number,)).fetchone()
            )

        return cls(database, database.write(work), on_spending)

    def add(self, path: int, kind: str, data: Record, save: bool = False) -> None:
        """Add an event. `save` puts it and all earlier ones on disk at once, for anything that was paid for."""
        text = json.dumps(data)
        with self._lock:
            self._unsaved.append((self.root.number, self.root.events, path, kind, text))
            self.root.apply(path, kind, json.loads(text))  # Only what a resumed run would read may be used.
            if save:
                self._database.write(self._save)
                self._unsaved.clear()
        if costs := data.get("review", data).get("costs"):
            self._on_spending(costs)

    def _save(self, connection: Connection) -> None:
        saved = connection.execute("SELECT 1 FROM events WHERE root = ? AND position = ?", self._unsaved[0][:2])
        if saved.fetchone():
            raise InputError(f"{shown(self._database.path, 200)} is being written by another run. Wait for that one.")
        connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", self._unsaved)
