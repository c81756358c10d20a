"""Shadow verdicts: what a reviewer says about calls that it was not assigned. The agent never sees them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from sqlite3 import Connection

from ope.log.live.snapshot import possible_treatments
from stepin.live.reviewing import Panel, Review, logger
from stepin.live.store import LogWriteError, Store

_THREADS = 8


def save_shadow(connection: Connection, panel: Panel, episode: int, step: int, arm: int, review: Review) -> None:
    """Store a shadow verdict, unless this decision already has one for this arm."""
    text = review.to_json(panel.redact)
    connection.execute("INSERT OR IGNORE INTO shadows VALUES (?, ?, ?, ?)", (episode, step, arm, text))


class ShadowQueue:
    """Runs shadow reviews in background threads while the trial runs."""

    def __init__(self, store: Store, panel: Panel) -> None:
        self._store, self._panel = store, panel

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS, "stepin-shadow")

    def submit(self, episode: int, step: int, drawn: int, by_policy: Sequence[Sequence[float]]) -> None:
        """Queue a review by each treatment arm that the logging policy or any regime could draw, but for `drawn`."""
        for arm in possible_treatments(by_policy):
            if arm != drawn:
                self._threads.submit(self._review, episode, step, arm)

    def _review(self, episode: int, step: int, arm: int) -> None:
        try:
            review = self._panel.review(arm, self._store.request(episode, step))
            with self._store.transaction() as connection:
                save_shadow(connection, self._panel, episode, step, arm, review)
        except LogWriteError as cause:
            logger.warning("A shadow verdict was lost; stepin replay can fill it in. %s", cause)

    def close(self, wait: bool) -> None:
        """Wait for the queued reviews, or drop them. A later `submit` starts new threads."""
        if threads := vars(self).pop("_threads", None):
            threads.shutdown(wait, cancel_futures=not wait)
