"""Asking a reviewer for a verdict within a timeout, and falling back if it fails."""

import asyncio
import contextvars
import inspect
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ope.diagnostics import Code
from ope.errors import InputError, shown, warn
from stepin.live.calls import Request, Reviewer, Verdict
from stepin.live.meter import METER, Meter
from stepin.live.threads import in_thread, run_in_new_loop

logger = logging.getLogger("stepin")

# The exceptions that a framework raises to suspend a run, such as LangGraph's interrupt. They are not failures.
Pauses = tuple[type[Exception], ...]

# An async timeout is waited out in this many parts, so that a stall of the event loop uses up at most one of them.
_PARTS_OF_TIMEOUT = 10
_FAILURES_IN_AN_OUTAGE = 3  # in a row


@dataclass(frozen=True)
class Review:
    """A verdict, and whether it came from the reviewer."""

    verdict: Verdict
    status: str = "reviewed"  # or "timeout", "error" or "cancelled", when the verdict is the trial's fallback
    cause: str = field(default="", compare=False)  # of a failure, without secrets. It is not stored.

    def to_json(self, redact: Callable[[Any], Any]) -> str:
        verdict = self.verdict
        fields = {"message": redact(verdict.message), "arguments": redact(verdict.arguments), "kind": verdict.kind}
        costs = {str(name): float(amount) for name, amount in verdict.costs.items()}
        return json.dumps({**fields, "rest_of_episode": verdict.rest_of_episode, "costs": costs, "status": self.status})

    @classmethod
    def from_json(cls, text: str) -> "Review":
        fields = json.loads(text)
        status = fields.pop("status")
        return cls(Verdict(**fields), status)


@dataclass(frozen=True)
class Panel:
    """The reviewers, one for each treatment arm, and the settings of `Trial` that govern a review."""

    reviewers: tuple[Reviewer, ...]
    timeout: float | None
    fallback: str
    verdicts: tuple[str, ...]
    redact: Callable[[Any], Any]

    def review(self, arm: int, request: Request, pauses: Pauses = (), meter: Meter | None = None) -> Review:
        """Return the review of this arm's reviewer, or the fallback if the reviewer fails or times out."""
        reviewer, meter = self.reviewers[arm - 1], meter or Meter(self.timeout)

        def ask() -> Any:
            answer = _begin(reviewer, request, meter)
            if inspect.isawaitable(answer):  # It gets a thread, because this one may have a running event loop.
                answer = in_thread(run_in_new_loop, self._within_timeout(_finish(answer, meter))).result()
            return answer

        try:
            answer = (
                contextvars.copy_context().run(ask) if self.timeout is None else in_thread(ask).result(self.timeout)
            )
            return self._check_answer(answer, request, meter)
        except pauses:
            raise
        except (Exception, asyncio.CancelledError) as cause:  # Nothing can cancel this thread but the reviewer itself.
            return self._report_failure(cause, meter)

    async def areview(self, arm: int, request: Request, pauses: Pauses, meter: Meter) -> Review:
        """Do the same as `review`, without blocking the event loop."""
        reviewer = self.reviewers[arm - 1]

        async def ask() -> Any:
            METER.set(meter)
            if is_async(reviewer):
                answer = _begin(reviewer, request, meter)
            else:
                answer = await asyncio.wrap_future(in_thread(_begin, reviewer, request, meter))
            return await _finish(answer, meter) if inspect.isawaitable(answer) else answer

        try:
            return self._check_answer(await self._within_timeout(ask()), request, meter)
        except pauses:
            raise
        except Exception as cause:
            return self._report_failure(cause, meter)

    def fallback_review(self, status: str, meter: Meter, cause: str = "") -> Review:
        """Give up a review, and return the one that stands in for it. That has the costs of the attempt."""
        meter.abandoned = True
        message = "This call could not be reviewed, so it was not run." if self.fallback == "block" else ""
        return Review(Verdict(self.fallback, message, costs={"seconds": meter.seconds, **meter.costs}), status, cause)

    async def _within_timeout(self, answer: Awaitable[Any]) -> Any:
        """Return the answer, or raise `TimeoutError`."""
        task = asyncio.ensure_future(answer)
        try:
            for _ in range(_PARTS_OF_TIMEOUT):
                await asyncio.wait([task], timeout=self.timeout and self.timeout / _PARTS_OF_TIMEOUT)
                if task.cancelled():
                    raise RuntimeError("The reviewer cancelled itself.")
                if task.done():
                    return task.result()
            raise TimeoutError
        finally:
            task.cancel()

    def _report_failure(self, cause: BaseException, meter: Meter) -> Review:
        text = self.redact(repr(cause))
        logger.warning("A review failed, so its fallback is to %s: %s", self.fallback, text)
        return self.fallback_review("timeout" if isinstance(cause, TimeoutError) else "error", meter, text)

    def _check_answer(self, answer: Any, request: Request, meter: Meter) -> Review:
        """Return the reviewer's answer as a review, with its time as a cost. Raise if it is not an allowed verdict."""
        verdict = Verdict(answer) if isinstance(answer, str) else answer
        if not isinstance(verdict, Verdict):
            raise InputError(f'The reviewer returned {shown(answer)}. Return a verdict, as in Verdict("approve").')
        meter.costs = {**meter.costs, **verdict.costs}  # They were spent even if the verdict is refused below.
        if verdict.kind not in self.verdicts:
            raise InputError(f"The reviewer said {verdict.kind!r}, which is not among the trial's `verdicts`.")
        costs = {"seconds": meter.seconds, **meter.costs}
        if verdict.arguments is None:
            return Review(Verdict(verdict.kind, verdict.message, rest_of_episode=verdict.rest_of_episode, costs=costs))
        per_call = [verdict.arguments] if isinstance(verdict.arguments, Mapping) else list(verdict.arguments)
        if len(per_call) != len(request.calls) or not all(isinstance(arguments, Mapping) for arguments in per_call):
            raise InputError(f"A replacement needs a dict of arguments for each of the {len(request.calls)} calls.")
        json.dumps(self.redact(per_call), allow_nan=False)  # What cannot be stored raises here, as a failed review.
        if per_call == [call.arguments for call in request.calls]:
            return Review(Verdict("approve", costs=costs))
        return Review(replace(verdict, arguments=per_call, costs=costs))


class Outages:
    """Warns as soon as a reviewer has failed several times in a row."""

    def __init__(self, fallback: str) -> None:
        self._consequence = "run unreviewed" if fallback == "approve" else "are blocked"
        self._failures_in_a_row: Counter[int] = Counter()  # by arm

    def observe(self, arm: int, review: Review) -> None:
        self._failures_in_a_row[arm] = self._failures_in_a_row[arm] + 1 if review.status != "reviewed" else 0
        if self._failures_in_a_row[arm] == _FAILURES_IN_AN_OUTAGE:
            message = (
                f"The reviewer has failed {_FAILURES_IN_AN_OUTAGE} times in a row, so its calls {self._consequence}."
            )
            warn(Code.MANY_FAILED_REVIEWS, f"{message} The latest cause: {review.cause[:500]}")


def as_reviewers(given: Any) -> tuple[Reviewer, ...]:
    """Return the reviewers, one for each treatment arm, from None, one function or a list of functions."""
    reviewers = () if given is None else tuple(given) if isinstance(given, Sequence) else (given,)
    if isinstance(given, str) or not all(map(callable, reviewers)):
        raise InputError("A reviewer is a function from a request to a verdict. Give one, or a list with one per arm.")
    return reviewers


def is_async(reviewer: Reviewer) -> bool:
    return inspect.iscoroutinefunction(reviewer) or inspect.iscoroutinefunction(type(reviewer).__call__)


def _begin(reviewer: Reviewer, request: Request, meter: Meter) -> Any:
    """Call the reviewer on the meter, which is left running only if the answer has yet to be awaited."""
    METER.set(meter)
    meter.start()
    answer = None
    try:
        answer = reviewer(request)
    finally:
        if not inspect.isawaitable(answer):
            meter.stop()
    return answer


async def _finish(answer: Awaitable[Any], meter: Meter) -> Any:
    try:
        return await answer
    finally:
        meter.stop()
