"""Verdicts that no agent waits for: in shadow while the trial runs, or replayed afterwards."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from stepin.live.ledger import Entry
from stepin.live.requests import request_at
from stepin.live.reviewing import Panel, Review, logger
from stepin.live.store import LogWriteError, Store

_THREADS = 8


def shadow_review(store: Store, panel: Panel, episode: int, step: int, arm: int) -> Review:
    with store.transaction(write=False) as connection:
        request = request_at(connection, episode, step)
    return panel.review(arm, request)


def keep(connection: sqlite3.Connection, panel: Panel, episode: int, step: int, arm: int, review: Review) -> None:
    """One verdict per row and arm: the first."""
    text = json.dumps(review.stored(panel.clean))
    connection.execute("INSERT OR IGNORE INTO shadows VALUES (?, ?, ?, ?)", (episode, step, arm, text))


class Shadows:
    def __init__(self, store: Store, panel: Panel) -> None:
        self._store, self._panel = store, panel

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS, "stepin-shadow")

    def ask(self, episode: int, entry: Entry) -> None:
        for arm, chance in enumerate(entry.chances):
            if arm not in (0, entry.arm) and chance > 0:
                self._threads.submit(self._hear, episode, entry.step, arm)

    def _hear(self, episode: int, step: int, arm: int) -> None:
        try:
            review = shadow_review(self._store, self._panel, episode, step, arm)
            with self._store.transaction() as connection:
                keep(connection, self._panel, episode, step, arm, review)
        except LogWriteError as cause:
            logger.warning("A shadow verdict was lost; stepin replay can fill it in. %s", cause)

    def close(self, wait: bool) -> None:
        if (threads := vars(self).pop("_threads", None)) is not None:
            threads.shutdown(wait, cancel_futures=not wait)
