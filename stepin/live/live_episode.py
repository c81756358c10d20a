"""The episodes of a live trial."""

import asyncio
import json
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, cast

from ope.diagnostics import Code
from ope.errors import InputError, shown, warn
from stepin.live import store
from stepin.live.calls import Features
from stepin.live.database import LogWriteError, Work
from stepin.live.deciding import Proposal, as_calls, barrier_refusal, needs_request, propose, with_request
from stepin.live.decision import Decision, apply_verdict
from stepin.live.episode import MAX_RESULT_CHARACTERS, Calls, Episode, checked_outcomes
from stepin.live.ledger import Entry, Ledger
from stepin.live.meter import Meter
from stepin.live.reviewing import Pauses, Review
from stepin.live.runtime import Runtime
from stepin.live.threads import in_thread

_UNLOGGED = "This call could not be recorded, so it was not run."


class LiveEpisode(Episode):
    """An episode of a `Trial`, which writes through its `Ledger`."""

    def __init__(self, runtime: Runtime, ledger: Ledger, entered: ContextVar[tuple[Episode, ...]], task: Any) -> None:
        super().__init__(runtime.design, task)
        self._runtime, self._ledger, self._entered = runtime, ledger, entered
        self._database = runtime.database

    @property
    def id(self) -> str:
        return self._ledger.id

    @property
    def attempt(self) -> int | None:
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
        self._runtime.outages.observe(entry.draw.arm, review)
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
        design, ledger = self._design, self._ledger
        async with self._runtime.proposing():
            proposing = self._runtime.helpers.submit(propose, design, call, features, key, context, refusal)
            proposal = await asyncio.wrap_future(proposing)
        entry = Entry(proposal)
        with design.handling_log_failure():
            if needs_request(design, proposal) and (
                request := await self._database.awrite(partial(ledger.request_for, proposal))
            ):
                proposal = await asyncio.wrap_future(in_thread(with_request, design, proposal, request))
            entry = await self._adraw(proposal)
        self._after_draw(entry, asyncio.get_running_loop())
        if entry.request is None:
            return self._decision(entry, entry.review, logged=entry.step is not None)

        with self._metering(entry) as meter:
            review = await design.panel.areview(entry.draw.arm, entry.request, pauses, meter)
        saved = None
        with design.handling_log_failure():
            saved = await self._database.awrite(partial(ledger.save_review, entry, review))
        self._runtime.outages.observe(entry.draw.arm, review)
        return self._decision(entry, saved or review, logged=saved is not None)

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        with self._design.handling_log_failure(), self._ending(checked_outcomes(outcome, outcomes)) as end:
            self._database.write(end)
            return True
        return False

    async def afinish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        with self._design.handling_log_failure(), self._ending(checked_outcomes(outcome, outcomes)) as end:
            await self._database.awrite(end)
            return True
        return False

    def close(self, crashed: bool = False) -> None:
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

    async def __aexit__(self, *error: object) -> None:
        is_written = not self._is_ours_to_end()
        self.__exit__(*error)
        if not is_written:
            with suppress(LogWriteError):  # The failure of `close` has been logged.
                await self._database.awrite(lambda _: None)

    def _is_ours_to_end(self) -> bool:
        return self._ledger in self._runtime.open_ledgers and self._ledger.is_ours()

    @contextmanager
    def _ending(self, outcomes: dict[str, float], crashed: bool = False) -> Iterator[Work[None]]:
        """Yield the work that ends the episode. Unless the block raises, it is taken to have been done."""
        ledger, unlogged = self._ledger, self._ledger.unlogged
        yield partial(ledger.end, "crashed" if crashed else "closed", outcomes, unlogged)
        ledger.unlogged -= unlogged
        self._runtime.open_ledgers.discard(ledger)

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

    def _after_draw(self, entry: Entry, loop: asyncio.AbstractEventLoop | None = None) -> None:
        if entry.step is None:
            self._ledger.unlogged += 1
        elif entry.is_new and self._design.shadow:
            self._runtime.shadows.submit(entry.episode, entry.step, entry.draw, loop)

    @contextmanager
    def _metering(self, entry: Entry) -> Iterator[Meter]:
        """Yield the meter of a review. If the block is cancelled, log that, with what the review had cost."""
        meter = Meter(self._design.panel.timeout, self)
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
            cleaned = self._design.redactor.clean_beginning(result, MAX_RESULT_CHARACTERS, entry.proposal.placeholders)
            values = entry.episode, step, json.dumps(cleaned), error, proximal, not entry.is_new
            self._runtime.write_soon(lambda connection: store.save_result(connection, *values))


class NoEpisode(Episode):
    """What `Trial.current_episode` is outside any episode. Its calls meet the barrier, but are not randomized."""

    id, attempt = "", None

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.design, None)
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

    def close(self, crashed: bool = False) -> None:
        pass

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        raise InputError("There is no episode here to finish. Call this inside `with trial.episode():`.")

    async def afinish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        return self.finish()
