"""Shadow verdicts: what a reviewer says about calls that it was not assigned. The agent never sees them."""

from collections.abc import Callable

from ope.errors import LogError
from ope.log.live.snapshot import possible_treatments
from stepin.live import store
from stepin.live.calls import Request
from stepin.live.database import Database
from stepin.live.deciding import Draw
from stepin.live.reviewing import Panel, Review, logger
from stepin.live.threads import Pool

_THREADS = 8


def stored_request(database: Database, episode: int, step: int) -> Request:
    """Return what a reviewer of this stored decision sees."""
    return database.read(lambda connection: store.load_request(connection, episode, step))


class ShadowQueue:
    """Runs shadow reviews in background threads while the trial runs. `observe` is called with each arm and review."""

    def __init__(self, database: Database, panel: Panel, observe: Callable[[int, Review], None]) -> None:
        self._database, self._panel, self._observe = database, panel, observe
        self._pool = Pool(_THREADS, "shadow")

    def submit(self, episode: int, step: int, draw: Draw) -> None:
        """Queue a review by each treatment arm that the logging policy or any regime could have drawn, but did not."""
        for arm in possible_treatments(draw.by_regime or [draw.propensities]):
            if arm != draw.arm:
                self._pool.submit(self._review, episode, step, arm)

    def close(self, wait: bool) -> None:
        """Wait for the queued reviews, or drop them."""
        self._pool.close(wait)

    def _review(self, episode: int, step: int, arm: int) -> None:
        try:
            review = self._panel.review(arm, stored_request(self._database, episode, step))
            text = review.to_json(self._panel.redact)
            self._database.write(lambda connection: store.save_shadow(connection, episode, step, arm, text))
        except LogError as cause:
            logger.warning("A shadow verdict was lost; stepin replay can fill it in. %s", cause)
        else:
            self._observe(arm, review)
