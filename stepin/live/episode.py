"""One run of an agent in a trial."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from ope.diagnostics import Code
from ope.errors import InputError, warn
from stepin.live.calls import Call, Request
from stepin.live.decision import Decision, carried_out
from stepin.live.design import Design
from stepin.live.ledger import Entry, Ledger, Proposal
from stepin.live.outcomes import outcomes_from
from stepin.live.reviewing import Review, in_thread
from stepin.live.shadows import Shadows
from stepin.live.store import LogWriteError

Calls = Call | Sequence[Call]
_UNLOGGED = "This call could not be recorded, so it was not run."


@dataclass(frozen=True)
class _Drawn:
    proposal: Proposal
    refusal: str | None
    entry: Entry | None  # None if it could not be logged
    request: Request | None  # set if a review is due


@dataclass(frozen=True)
class Shared:
    """What the episodes of one trial have in common."""

    design: Design
    shadows: Shadows
    on_log_failure: str
    current: ContextVar[tuple["Episode", ...]]  # the `with` blocks that are open here, innermost last
    running: set["Episode"]  # in this process


class Episode:
    """Make one with `Trial.episode`. As a `with` block, it is the episode that adapters use, and it notices crashes."""

    def __init__(self, ledger: Ledger, shared: Shared) -> None:
        self._ledger, self._design, self._shared = ledger, shared.design, shared
        self._lets_through: tuple[type[Exception], ...] = ()  # a framework's pauses, which are no reviewer's crash

    @property
    def id(self) -> str:
        return self._ledger.id

    @property
    def attempt(self) -> int | None:
        return self._ledger.attempt

    def decide(
        self, call: Calls, features: Mapping[str, Any] | None = None, *, key: object = None, context: Any = None
    ) -> Decision:
        """Apply the barrier, flip one coin, record it, and only then ask any reviewer.

        A list of calls is a batch, with one coin and one verdict. The same `key` returns the stored arm and verdict.
        `context` is whatever else a reviewer should see, such as the conversation.
        """
        drawn, review = self._draw(call, features, key, context, None), None
        if drawn.entry and drawn.request:
            with self._cancellable(drawn):
                review = self._design.panel.review(drawn.entry.arm, drawn.request, self._lets_through)
        return self._conclude(drawn, review)

    async def adecide(
        self, call: Calls, features: Mapping[str, Any] | None = None, *, key: object = None, context: Any = None
    ) -> Decision:
        """`decide`, without blocking the event loop."""
        return await self._adecide(call, features, key, context, None)

    async def _adecide(
        self, call: Calls, features: Mapping[str, Any] | None, key: object, context: Any, refusal: str | None
    ) -> Decision:
        """`refusal` is that of a framework's own approvers."""
        start, drawing = time.monotonic(), in_thread(lambda: self._draw(call, features, key, context, refusal))
        try:
            drawn: _Drawn = await asyncio.wrap_future(drawing)
        except asyncio.CancelledError:
            drawing.add_done_callback(lambda done: None if done.exception() else self._cancel(done.result(), start))
            raise
        if not (drawn.entry and drawn.request):
            return self._conclude(drawn, None)
        with self._cancellable(drawn):
            review = await self._design.panel.areview(drawn.entry.arm, drawn.request, self._lets_through)
        return await asyncio.to_thread(self._conclude, drawn, review)

    def finish(self, outcome: float | None = None, **outcomes: float | None) -> bool:
        """Record how it ended; other keywords become columns such as `outcome_safe`. True once that is on disk."""
        if not (results := outcomes_from(outcome, outcomes)):
            raise InputError("finish needs an outcome, as in finish(outcome=1.0). If it is unknown, do not call it.")
        return self._end("closed", results)

    def __enter__(self) -> Self:
        self._shared.current.set((*self._shared.current.get(), self))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._shared.current.set(tuple(each for each in self._shared.current.get() if each is not self))
        if self in self._shared.running:
            with suppress(*[LogWriteError] * (kind is not None)):  # the agent's own error is the one to see
                self._end("closed" if kind is None else "crashed", {})

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, trace)

    def _end(self, state: str, outcomes: dict[str, float]) -> bool:
        with self._logging():
            self._opened().end(state, outcomes)
            self._shared.running.discard(self)
            return True
        return False

    def _opened(self) -> Ledger:
        if self._ledger.number is None:
            self._ledger.open()
        return self._ledger

    @contextmanager
    def _logging(self) -> Iterator[None]:
        try:
            yield
        except LogWriteError as cause:
            if self._shared.on_log_failure == "raise":
                raise
            meanwhile = "run unreviewed" if self._shared.on_log_failure == "run" else "are blocked"
            warn(Code.UNLOGGED_DECISIONS, f"{cause} Until then, calls {meanwhile}.")

    def _draw(
        self, call: Calls, given: Mapping[str, Any] | None, key: object, context: Any, refusal: str | None
    ) -> _Drawn:
        design = self._design
        proposal = Proposal.of(design, tuple(call) if isinstance(call, (list, tuple)) else (call,), context, key)  # type: ignore[arg-type]
        refusal = refusal or design.refusal(proposal.calls)
        features = design.own_features(proposal.calls, given)
        with self._logging():
            ledger, triggered = self._opened(), (True, "every call")
            found = ledger.preview(proposal, features) if design.trigger and refusal is None else None
            if isinstance(found, Request) and design.trigger:
                answer = design.trigger(found)
                eligible, reason = (
                    answer if isinstance(answer, tuple) else (answer, "trigger" if answer else "not by the trigger")
                )
                triggered = bool(eligible), design.redactor.clean(str(reason), proposal.marks)
            entry = found if isinstance(found, Entry) else ledger.draw(proposal, features, refusal, triggered)
            if design.shadow and entry.is_new:
                assert ledger.number is not None
                self._shared.shadows.ask(ledger.number, entry)
            due = entry.arm > 0 and entry.review is None
            return _Drawn(proposal, refusal, entry, ledger.request(entry.step) if due else None)
        self._ledger.unlogged += 1
        return _Drawn(proposal, refusal, None, None)

    @contextmanager
    def _cancellable(self, drawn: _Drawn) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._cancel(drawn, start)
            raise

    def _cancel(self, drawn: _Drawn, start: float) -> None:
        if drawn.entry and drawn.request:
            with suppress(LogWriteError):  # a review with no verdict is read as cancelled too
                self._ledger.settle(drawn.entry.step, self._design.panel.unheard("cancelled", start), drawn.proposal)

    def _conclude(self, drawn: _Drawn, review: Review | None) -> Decision:
        proposal, entry = drawn.proposal, drawn.entry
        if entry is None:
            refusal = drawn.refusal or (_UNLOGGED if self._shared.on_log_failure == "block" else None)
            return Decision(() if refusal else proposal.calls, refusal, reason="not logged")
        logged = review is None
        if review is not None:
            with self._logging():
                review, logged = self._ledger.settle(entry.step, review, proposal), True
        review = review or entry.review
        verdict = review.verdict if review else None
        refusal = drawn.refusal or (_UNLOGGED if not logged and self._shared.on_log_failure == "block" else None)
        calls, message = ((), refusal) if refusal else carried_out(verdict, proposal, self._design)
        reviewed, record = verdict if entry.arm else None, self._recorder(entry.step, proposal)
        chance = 1 - entry.chances[0]
        return Decision(calls, message, entry.arm, entry.eligible, entry.reason, chance, reviewed, entry.step, record)

    def _recorder(self, step: int, proposal: Proposal) -> Callable[[Any, bool, float | None], None]:
        def record(result: Any, error: bool, proximal: float | None) -> None:
            with self._logging():
                self._ledger.record(step, result, error, proximal, proposal.marks)

        return record
