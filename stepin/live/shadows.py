"""Shadow verdicts: what a reviewer says about calls that it was not assigned. The agent never sees them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from contextvars import Context

from ope.errors import LogError
from ope.log.live.snapshot import possible_treatments
from stepin.live import store
from stepin.live.calls import Request
from stepin.live.database import Database
from stepin.live.deciding import Draw
from stepin.live.meter import Meter
from stepin.live.reviewing import Panel, Review, is_async, logger
from stepin.live.threads import Pool, running_loop

_THREADS = 8
_POLL_SECONDS = 0.05


def stored_request(database: Database, episode: int, step: int) -> Request:
    """Return what a reviewer of this stored decision sees."""
    return database.read(lambda connection: store.load_request(connection, episode, step))


class ShadowQueue:
    """Runs shadow reviews in background threads while the trial runs. `observe` is called with each arm and review."""

    def __init__(self, database: Database, panel: Panel, observe: Callable[[int, Review], None]) -> None:
        self._database, self._panel, self._observe = database, panel, observe
        self._pool = Pool(_THREADS, "shadow")
        self._blocked_loop: asyncio.AbstractEventLoop | None = None  # the one in which `close` is waiting

    def submit(self, episode: int, step: int, draw: Draw, loop: asyncio.AbstractEventLoop | None) -> None:
        """Queue a review by each treatment arm that the logging policy or any regime could have drawn, but did not.

        They get none of the agent's context variables, through which a framework would show them to the agent.
        """
        for arm in possible_treatments(draw.by_regime or [draw.propensities]):
            if arm != draw.arm:
                Context().run(self._pool.submit, self._review, episode, step, arm, loop)

    def close(self, drop: bool) -> None:
        """Wait for the queued reviews, or drop them."""
        self._blocked_loop = running_loop()
        self._pool.close(wait=not drop, drop=drop)
        self._blocked_loop = None

    def _ask(self, arm: int, request: Request, loop: asyncio.AbstractEventLoop | None) -> Review:
        """Run an async reviewer in the agent's own loop, to which its clients and locks belong, while that lasts."""

        def is_running() -> bool:
            return loop is not None and loop.is_running() and loop is not self._blocked_loop

        if loop is not None and is_running() and is_async(self._panel.reviewers[arm - 1]):
            reviewing = self._panel.areview(arm, request, (), Meter(self._panel.timeout))
            with suppress(RuntimeError, CancelledError):  # The loop has ended meanwhile.
                future = asyncio.run_coroutine_threadsafe(reviewing, loop)
                while is_running() and not future.done():
                    wait([future], _POLL_SECONDS)
                if not future.cancel():
                    return future.result()
        return self._panel.review(arm, request)

    def _review(self, episode: int, step: int, arm: int, loop: asyncio.AbstractEventLoop | None) -> None:
        try:
            review = self._ask(arm, stored_request(self._database, episode, step), loop)
            text = review.to_json(self._panel.redact)
            self._database.write(lambda connection: store.save_shadow(connection, episode, step, arm, text))
        except LogError as cause:
            logger.warning("A shadow verdict was lost; stepin replay can fill it in. %s", cause)
        else:
            self._observe(arm, review)
