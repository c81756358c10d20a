"""One run of an agent in a trial."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, cast

from ope.errors import InputError
from stepin.live.calls import Call, Features
from stepin.live.decision import Decision, apply_verdict
from stepin.live.ledger import Draw, Ledger, propose
from stepin.live.outcomes import outcome_columns
from stepin.live.reviewing import Pauses, Review, in_thread
from stepin.live.shadows import ShadowQueue
from stepin.live.store import LogWriteError

Calls = Call | Sequence[Call]
_UNLOGGED = "This call could not be recorded, so it was not run."


class Episode:
    """One run of an agent on a task. Make one with `Trial.episode`.

    Inside its `with` block, adapters and decorated tools send their calls to this episode. If the block raises, the
    episode is recorded as crashed.
    """

    def __init__(
        self, ledger: Ledger, shadows: ShadowQueue, entered: ContextVar[tuple["Episode", ...]], owned: set["Episode"]
    ) -> None:
        self._ledger, self._shadows = ledger, shadows
        self._entered, self._owned = entered, owned  # shared with the trial's `Runtime`, which describes them
        self._design = ledger.design
        self._pauses: Pauses = ()

    @property
    def id(self) -> str:
        """The id that the episode was given, or a random one. `Trial.finish` takes it."""
        return self._ledger.id

    @property
    def attempt(self) -> int | None:
        """Which run of its id this is, counting from 1. It may be None if the file could not be written."""
        return self._ledger.attempt

    def decide(
        self, call: Calls, features: Features | None = None, *, key: object = None, context: Any = None
    ) -> Decision:
        """Decide whether a proposed call is reviewed, and return what the agent should do.

        The barrier is applied first. Then an arm is drawn and written to disk, and only then is a reviewer asked.

        Args:
            call: The proposed call. A list of calls is a batch, which gets one draw and one verdict.
            features: Numbers or text that describe the call, for policies and analyses to use.
            key: Identifies a call that may be retried. A key that this episode has seen returns the stored arm and
                verdict, in any process.
            context: Anything else that the reviewer should see, such as the conversation.

        Returns:
            The decision. Run its `call`, or give the agent its `message` if `call` is None.

        Raises:
            LogWriteError: If the file cannot be written, and the trial's `on_log_failure` is "raise".

        Examples:
            >>> import stepin
            >>> def reviewer(request):
            ...     return stepin.Verdict("replace", arguments={"amount": 100})
            >>> with stepin.Trial("decide.db", reviewer, propensity=1.0) as trial, trial.episode() as episode:
            ...     episode.decide(stepin.Call("refund", {"amount": 140}), features={"write": 1}).call
            Call(tool='refund', arguments={'amount': 100})
        """
        draw = self._draw(call, features, key, context, None)
        if draw.request is None:
            return self._conclude(draw)
        with self._recording_cancellation(draw):
            review = self._design.panel.review(draw.arm, draw.request, self._pauses)
        return self._conclude(draw, review)

    async def adecide(
        self, call: Calls, features: Features | None = None, *, key: object = None, context: Any = None
    ) -> Decision:
        """Do the same as `decide`, without blocking the event loop.

        Args:
            call: The proposed call, or a list of calls that form a batch.
            features: Numbers or text that describe the call.
            key: Identifies a call that may be retried.
            context: Anything else that the reviewer should see.

        Returns:
            The decision. If the task is cancelled, the row stays in its arm and its review is logged as cancelled.
        """
        return await self._adecide(call, features, key, context, None)

    async def _adecide(
        self, call: Calls, features: Features | None, key: object, context: Any, refusal: str | None
    ) -> Decision:
        start = time.monotonic()
        drawing = in_thread(self._draw, call, features, key, context, refusal)
        try:
            draw: Draw = await asyncio.wrap_future(drawing)
        except asyncio.CancelledError:  # The thread cannot be stopped, so its draw may still reach the disk.
            drawing.add_done_callback(lambda done: None if done.exception() else self._cancel(done.result(), start))
            raise
        if draw.request is None:
            return self._conclude(draw)
        with self._recording_cancellation(draw):
            review = await self._design.panel.areview(draw.arm, draw.request, self._pauses)
        return await asyncio.to_thread(self._conclude, draw, review)

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        """Record the episode's outcomes. If they are unknown, do not call this.

        Args:
            outcome: The main outcome. Higher is taken to be better, unless the trial's `lower_is_better` names it.
            **outcomes: Other outcomes. For example, `safe=1` becomes the column `outcome_safe`.

        Returns:
            True once the outcomes are on disk. False if the file could not be written, and the trial's
            `on_log_failure` is not "raise".
        """
        if not (columns := outcome_columns(outcome, **outcomes)):
            raise InputError("finish needs an outcome, as in finish(outcome=1.0). If it is unknown, do not call it.")
        return self._end(columns)

    def __enter__(self) -> Self:
        self._entered.set((*self._entered.get(), self))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._entered.set(tuple(each for each in self._entered.get() if each is not self))
        if self not in self._owned:
            return
        if error_type is None:
            self._end({})
        else:
            with suppress(LogWriteError):  # The agent's own error is the one to show.
                self._end({}, crashed=True)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__(*error)

    def _end(self, outcomes: dict[str, float], crashed: bool = False) -> bool:
        """Record how the episode ended, and return whether that reached the disk."""
        with self._design.handling_log_failure():
            self._ledger.end("crashed" if crashed else "closed", outcomes)
            self._owned.discard(self)
            return True
        return False

    def _draw(self, call: Calls, features: Features | None, key: object, context: Any, refusal: str | None) -> Draw:
        """Apply the barrier, draw an arm and log it. This is everything that comes before the review."""
        design, ledger = self._design, self._ledger
        proposal = propose(design, call, features, key, context, refusal)
        with design.handling_log_failure():
            draw = ledger.draw(proposal)
            assert draw.step is not None
            if design.shadow and draw.is_new:
                self._shadows.submit(ledger.number, draw.step, draw.arm, draw.by_regime or [draw.propensities])
            if draw.arm and draw.review is None and design.panel.reviewers:
                draw.request = ledger.store.request(ledger.number, draw.step)
            return draw
        ledger.unlogged += 1
        return Draw(proposal)

    @contextmanager
    def _recording_cancellation(self, draw: Draw) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._cancel(draw, start)
            raise

    def _cancel(self, draw: Draw, start: float) -> None:
        if draw.request:
            with suppress(LogWriteError):  # A review with no stored verdict is read as cancelled too.
                self._ledger.save_review(draw, self._design.panel.fallback_review("cancelled", start))

    def _conclude(self, draw: Draw, review: Review | None = None) -> Decision:
        """Log the review, if there is a new one, and return what the agent should do."""
        proposal, step = draw.proposal, draw.step
        logged = step is not None and review is None
        if review:
            with self._design.handling_log_failure():
                review = self._ledger.save_review(draw, review)
                logged = True
        refusal = proposal.refusal or (_UNLOGGED if not logged and self._design.on_log_failure == "block" else None)
        review = review or draw.review
        verdict = review.verdict if review else None
        calls, message = ((), refusal) if refusal else apply_verdict(verdict, proposal, self._design)
        if not draw.arm:
            verdict = None  # A block in the control arm came from the barrier or an earlier step, not from a reviewer.
        propensity = 1 - draw.propensities[0]
        save_result = None if step is None else partial(self._ledger.save_result, step, proposal.placeholders)
        drawn = draw.arm, draw.eligible, draw.reason, propensity
        name = self._design.logging_policy.arms[draw.arm] if self._design.logging_policy.arms.named else None
        return Decision(calls, message, *drawn, verdict, step, save_result, arm_name=cast(str | None, name))
