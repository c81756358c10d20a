"""One run of an agent in a trial."""

import asyncio
import json
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, cast

from ope.diagnostics import Code
from ope.errors import InputError, shown, warn
from stepin.live import store
from stepin.live.calls import Call, Features
from stepin.live.database import LogWriteError, Work
from stepin.live.deciding import Proposal, as_calls, barrier_refusal, needs_request, propose, with_request
from stepin.live.decision import Decision, apply_verdict
from stepin.live.ledger import Entry, Ledger
from stepin.live.meter import Meter
from stepin.live.outcomes import outcome_columns
from stepin.live.reviewing import Pauses, Review
from stepin.live.runtime import Runtime
from stepin.live.threads import in_thread

Calls = Call | Sequence[Call]
_UNLOGGED = "This call could not be recorded, so it was not run."
_MAX_RESULT_CHARACTERS = 20_000


class Episode:
    """One run of an agent on a task. Make one with `Trial.episode`.

    Inside its `with` block, adapters and decorated tools send their calls to this episode. If the block raises, the
    episode is recorded as crashed.
    """

    def __init__(self, runtime: Runtime, ledger: Ledger, entered: ContextVar[tuple["Episode", ...]]) -> None:
        self._runtime, self._ledger, self._entered = runtime, ledger, entered
        self._design, self._database = runtime.design, runtime.database

    @property
    def id(self) -> str:
        """The id that the episode was given, or a random one. `Trial.finish` takes it."""
        return self._ledger.id

    @property
    def attempt(self) -> int | None:
        """Which run of its id this is, counting from 1. It may be None if the file could not be written."""
        if self._ledger.attempt is None:
            with suppress(LogWriteError):
                self._database.read(lambda _: None)  # An episode that began in an event loop may still be queued.
        return self._ledger.attempt

    def decide(
        self,
        call: Calls,
        features: Features | None = None,
        *,
        key: object = None,
        context: Any = None,
        refusal: str | None = None,
        pauses: Pauses = (),
    ) -> Decision:
        """Decide whether a proposed call is reviewed, and return what the agent should do.

        The barrier is applied first. Then an arm is drawn and written to disk, and only then is a reviewer asked.

        Args:
            call: The proposed call. A list of calls is a batch, which gets one draw and one verdict.
            features: Numbers or text that describe the call, for policies and analyses to use.
            key: Identifies a call that may be retried. A key that this episode has seen returns the stored arm and
                verdict, in any process.
            context: Anything else that the reviewer should see, such as the conversation.
            refusal: The message of your own approver, if it has refused the call. It is logged as the barrier's is.
            pauses: The types of exception with which a reviewer may suspend the run. They are raised, and are not
                failed reviews. Give a `key` too, so that the call keeps its arm when the run resumes.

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
        design, ledger, write = self._design, self._ledger, self._database.write
        proposal = propose(design, call, features, key, context, refusal)
        entry = Entry(proposal)
        with design.handling_log_failure():
            if needs_request(design, proposal) and (request := write(partial(ledger.request_for, proposal))):
                proposal = with_request(design, proposal, request)
            entry = write(partial(ledger.draw, proposal))
        self._after_draw(entry)
        if entry.request is None:
            return self._decision(entry, entry.review, logged=entry.step is not None)

        with self._metering(entry) as meter:
            review = design.panel.review(entry.draw.arm, entry.request, pauses, meter)
        saved = None
        with design.handling_log_failure():
            saved = write(partial(ledger.save_review, entry, review))
        self._runtime.observe(entry.draw.arm, review)
        return self._decision(entry, saved or review, logged=saved is not None)

    async def adecide(
        self,
        call: Calls,
        features: Features | None = None,
        *,
        key: object = None,
        context: Any = None,
        refusal: str | None = None,
        pauses: Pauses = (),
    ) -> Decision:
        """Do the same as `decide`, without blocking the event loop.

        Args:
            call: The proposed call, or a list of calls that form a batch.
            features: Numbers or text that describe the call.
            key: Identifies a call that may be retried.
            context: Anything else that the reviewer should see.
            refusal: The message of your own approver, if it has refused the call.
            pauses: The types of exception with which a reviewer may suspend the run.

        Returns:
            The decision. If the task is cancelled, the row stays in its arm and its review is logged as cancelled.
        """
        design, ledger = self._design, self._ledger
        async with self._runtime.proposing():
            proposing = self._runtime.helpers.submit(propose, design, call, features, key, context, refusal)
            proposal = await asyncio.wrap_future(proposing)
        entry = Entry(proposal)
        with design.handling_log_failure():
            if needs_request(design, proposal) and (
                request := await self._write(partial(ledger.request_for, proposal))
            ):
                proposal = await asyncio.wrap_future(in_thread(with_request, design, proposal, request))
            entry = await self._adraw(proposal)
        self._after_draw(entry)
        if entry.request is None:
            return self._decision(entry, entry.review, logged=entry.step is not None)

        with self._metering(entry) as meter:
            review = await design.panel.areview(entry.draw.arm, entry.request, pauses, meter)
        saved = None
        with design.handling_log_failure():
            saved = await self._write(partial(ledger.save_review, entry, review))
        self._runtime.observe(entry.draw.arm, review)
        return self._decision(entry, saved or review, logged=saved is not None)

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        """Record the episode's outcomes. If they are unknown, do not call this.

        Args:
            outcome: The main outcome. Higher is taken to be better, unless the trial's `lower_is_better` names it.
            **outcomes: Other outcomes. For example, `safe=1` becomes the column `outcome_safe`.

        Returns:
            True once the outcomes are on disk. False if the file could not be written, and the trial's
            `on_log_failure` is not "raise".
        """
        with self._design.handling_log_failure(), self._ending(_checked(outcome, outcomes)) as end:
            self._database.write(end)
            return True
        return False

    async def afinish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        """Do the same as `finish`, without blocking the event loop.

        Args:
            outcome: The main outcome.
            **outcomes: Other outcomes.

        Returns:
            Whether the outcomes are on disk.
        """
        with self._design.handling_log_failure(), self._ending(_checked(outcome, outcomes)) as end:
            await self._write(end)
            return True
        return False

    def close(self, crashed: bool = False) -> None:
        """Record that this process no longer runs the episode. The end of its `with` block does this.

        The episode can still be given an outcome, or be reopened.

        Args:
            crashed: Whether the agent failed. If so, the episode has the trial's `crash_outcome` until it has its own.
        """
        if self._is_ours_to_end():
            # After a crash, the agent's own error is the one to show.
            with suppress(*([LogWriteError] if crashed else [])), self._ending({}, crashed) as end:
                self._runtime.write_soon(end)

    def __enter__(self) -> Self:
        self._entered.set((*self._entered.get(), self))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._entered.set(tuple(each for each in self._entered.get() if each is not self))
        self.close(crashed=error_type is not None)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        is_written = not self._is_ours_to_end()
        self.__exit__(*error)
        if not is_written:
            with suppress(LogWriteError):  # The failure of `close` has been logged.
                await self._write(lambda _: None)

    def _is_ours_to_end(self) -> bool:
        return self._ledger in self._runtime.open_ledgers and self._ledger.pid == os.getpid()

    @contextmanager
    def _ending(self, outcomes: dict[str, float], crashed: bool = False) -> Iterator[Work[None]]:
        """Yield the work that ends the episode. Unless the block raises, it is taken to have been done."""
        ledger, unlogged = self._ledger, self._ledger.unlogged
        yield partial(ledger.end, "crashed" if crashed else "closed", outcomes, unlogged)
        ledger.unlogged -= unlogged
        self._runtime.open_ledgers.discard(ledger)

    async def _write(self, work: Work[Any]) -> Any:
        """Await a write, which goes ahead even if the task is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._database.submit(work)))

    async def _adraw(self, proposal: Proposal) -> Entry:
        def cancel_review(done: Future[Entry]) -> None:
            if not done.cancelled() and not done.exception():
                self._after_draw(done.result())
                self._save_cancellation(done.result(), Meter())

        waiting_since = time.monotonic()
        async with self._runtime.drawing():
            drawing = self._database.submit(partial(self._ledger.draw, proposal), waiting_since)
            try:
                return await asyncio.wrap_future(drawing)
            except asyncio.CancelledError:  # If the draw has begun, it still reaches the disk.
                drawing.add_done_callback(cancel_review)
                raise

    def _after_draw(self, entry: Entry) -> None:
        if entry.step is None:
            self._ledger.unlogged += 1
        elif entry.is_new and self._design.shadow:
            self._runtime.shadows.submit(entry.episode, entry.step, entry.draw)

    @contextmanager
    def _metering(self, entry: Entry) -> Iterator[Meter]:
        """Yield the meter of a review. If the block is cancelled, log that, with what the review had cost."""
        meter = Meter(self._design.panel.timeout)
        try:
            yield meter
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._save_cancellation(entry, meter)
            raise

    def _save_cancellation(self, entry: Entry, meter: Meter) -> None:
        if entry.request:
            review = self._design.panel.fallback_review("cancelled", meter)
            with suppress(LogWriteError):  # A review with no stored verdict is read as cancelled too.
                self._runtime.write_soon(partial(self._ledger.save_review, entry, review))

    def _decision(self, entry: Entry, review: Review | None, logged: bool) -> Decision:
        """Return what the agent should do. `logged` is whether the draw and any review are on disk."""
        design, proposal, draw = self._design, entry.proposal, entry.draw
        refusal = proposal.refusal or (_UNLOGGED if not logged and design.on_log_failure == "block" else None)
        verdict = review.verdict if review else None
        calls, message = ((), refusal) if refusal else apply_verdict(verdict, proposal, design)
        arms = design.logging_policy.arms
        return Decision(
            calls,
            message,
            draw.arm,
            draw.eligible,
            draw.reason,
            propensity=1 - draw.propensities[0],
            verdict=verdict if draw.arm else None,  # A block in the control arm did not come from a reviewer.
            step=entry.step,
            _save_result=partial(self._save_result, entry),
            arm_name=cast(str, arms[draw.arm]) if arms.named else None,
        )

    def _save_result(self, entry: Entry, result: Any, error: bool, proximal: float | None) -> None:
        if (step := entry.step) is not None:
            cleaned = self._design.redactor.clean_beginning(result, _MAX_RESULT_CHARACTERS, entry.proposal.placeholders)
            values = entry.episode, step, json.dumps(cleaned), error, proximal
            self._runtime.write_soon(lambda connection: store.save_result(connection, *values))


class NoEpisode(Episode):
    """What `Trial.current_episode` is outside any episode. Its calls meet the barrier, but are not randomized."""

    id, attempt = "", None

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._has_warned = False

    def decide(self, call: Calls, features: Features | None = None, **options: Any) -> Decision:
        calls = as_calls(call)
        refusal = options.get("refusal") or barrier_refusal(self._runtime.design, calls)
        with suppress(LogWriteError):
            self._runtime.write_soon(store.count_call_outside_episode)
        if not self._has_warned:
            self._has_warned = True
            warn(
                Code.CALL_OUTSIDE_EPISODE,
                f"{shown(calls[0].tool)} was called outside any episode, so it was not randomized. Run the agent "
                "inside `with trial.episode():`, and give threads a copy of that context. With the proxy, name the "
                'episode in _meta["stepin/episode"], or use --episode-arg or --episode.',
            )
        return Decision(() if refusal else calls, refusal, reason="no episode")

    async def adecide(self, call: Calls, features: Features | None = None, **options: Any) -> Decision:
        return self.decide(call, features, **options)

    def _is_ours_to_end(self) -> bool:
        return False

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        raise InputError("There is no episode here to finish. Call this inside `with trial.episode():`.")

    async def afinish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        return self.finish()


def _checked(outcome: float | None, others: dict[str, float | None]) -> dict[str, float]:
    if not (columns := outcome_columns(outcome, **others)):
        raise InputError("finish needs an outcome, as in finish(outcome=1.0). If it is unknown, do not call it.")
    return columns
