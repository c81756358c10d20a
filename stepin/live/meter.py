"""The time and the costs of one review, which outlive a reviewer that fails."""

import time
from collections import Counter
from collections.abc import Mapping
from contextvars import ContextVar


class Meter:
    """Measures one review. Code that the reviewer calls finds it in `METER`.

    Attributes:
        episode: The episode under review. Tools that the reviewer calls are no part of it.
        costs: What the review has spent so far. They are logged even if it then fails, times out or is cancelled.
        abandoned: Whether the trial has stopped waiting for the verdict. A thread cannot be killed, so a reviewer
            should look at this before it spends more.
    """

    def __init__(self, timeout: float | None = None, episode: object = None) -> None:
        self.episode = episode
        self.costs: dict[str, float] = {}
        self.abandoned = False
        self._timeout = timeout
        self._started: float | None = None
        self._stopped: float | None = None

    def start(self) -> None:
        """Start the clock. This is called as the reviewer begins, so that no wait for a thread or a task counts."""
        self._started = time.monotonic()

    def stop(self) -> None:
        """Stop the clock. This is called as the reviewer returns, so that no wait for its caller to resume counts."""
        self._stopped = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time that the reviewer has taken."""
        return 0.0 if self._started is None else (self._stopped or time.monotonic()) - self._started

    @property
    def seconds_left(self) -> float:
        """The time until the review's timeout: infinite if there is none, and 0 once the review is abandoned."""
        if self.abandoned:
            return 0.0
        return float("inf") if self._timeout is None else max(self._timeout - self.seconds, 0.0)

    def charge(self, costs: Mapping[str, float]) -> None:
        """Add to the review's costs. A cost that the verdict also states is logged as the verdict has it."""
        total = Counter(self.costs)
        total.update(costs)
        self.costs = dict(total)


METER: ContextVar[Meter | None] = ContextVar("meter", default=None)  # of the review that is running, if any
