"""Asking a reviewer for a verdict within a timeout, and falling back if it fails."""

import asyncio
import contextvars
import inspect
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from ope.errors import InputError, shown
from stepin.live.calls import Request, Reviewer, Verdict

logger = logging.getLogger("stepin")

# The exceptions that a framework raises to suspend a run, such as LangGraph's interrupt. They are not failures.
Pauses = tuple[type[Exception], ...]


@dataclass(frozen=True)
class Review:
    """A verdict, and whether it came from the reviewer."""

    verdict: Verdict
    status: str = "reviewed"  # or "timeout", "error" or "cancelled", when the verdict is the trial's fallback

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

    def review(self, arm: int, request: Request, pauses: Pauses = ()) -> Review:
        """Return the review of this arm's reviewer, or the fallback if the reviewer fails or times out."""
        reviewer, start = self.reviewers[arm - 1], time.monotonic()
        try:
            if self.timeout is not None:
                answer = in_thread(lambda: _resolve(reviewer(request), self.timeout)).result(self.timeout)
            elif inspect.isawaitable(answer := reviewer(request)):
                answer = in_thread(_resolve, answer).result()  # This thread may already have a running event loop.
            return self._check_answer(answer, request, start)
        except pauses:
            raise
        except Exception as cause:
            return self._report_failure(cause, start)

    async def areview(self, arm: int, request: Request, pauses: Pauses = ()) -> Review:
        """Do the same as `review`, without blocking the event loop."""
        start = time.monotonic()
        try:
            async with asyncio.timeout(self.timeout):
                answer = await asyncio.wrap_future(in_thread(self.reviewers[arm - 1], request))
                answer = await answer if inspect.isawaitable(answer) else answer
            return self._check_answer(answer, request, start)
        except pauses:
            raise
        except Exception as cause:
            return self._report_failure(cause, start)

    def fallback_review(self, status: str, start: float) -> Review:
        """Return the review that stands in for one that began at `start` and gave no verdict."""
        message = "This call could not be reviewed, so it was not run." if self.fallback == "block" else ""
        return Review(Verdict(self.fallback, message, costs={"seconds": time.monotonic() - start}), status)

    def forbid_replace(self, because: str) -> None:
        """Raise if reviewers may say "replace". Adapters call this where they could not carry out that verdict."""
        if "replace" in self.verdicts:
            raise InputError(
                f'The verdict "replace" cannot be carried out, because {because}. '
                'Give the trial verdicts=["approve", "ask", "block"].'
            )

    def _report_failure(self, cause: Exception, start: float) -> Review:
        logger.warning("A review failed, so its fallback is to %s: %s", self.fallback, self.redact(repr(cause)))
        return self.fallback_review("timeout" if isinstance(cause, TimeoutError) else "error", start)

    def _check_answer(self, answer: Any, request: Request, start: float) -> Review:
        """Return the reviewer's answer as a review, with its time as a cost. Raise if it is not an allowed verdict."""
        verdict = Verdict(answer) if isinstance(answer, str) else answer
        if not isinstance(verdict, Verdict):
            raise InputError(f'The reviewer returned {shown(answer)}. Return a verdict, as in Verdict("approve").')
        if verdict.kind not in self.verdicts:
            raise InputError(f"The reviewer said {verdict.kind!r}, which is not among the trial's `verdicts`.")
        costs = {"seconds": time.monotonic() - start, **verdict.costs}
        if verdict.arguments is None:
            return Review(replace(verdict, costs=costs))
        per_call = [verdict.arguments] if isinstance(verdict.arguments, Mapping) else list(verdict.arguments)
        if len(per_call) != len(request.calls) or not all(isinstance(arguments, Mapping) for arguments in per_call):
            raise InputError(f"A replacement needs a dict of arguments for each of the {len(request.calls)} calls.")
        self.redact(per_call)  # Arguments that cannot be stored raise here, where they count as a failed review.
        if per_call == [call.arguments for call in request.calls]:
            return Review(Verdict("approve", costs=costs))
        return Review(replace(verdict, arguments=per_call, costs=costs))


def as_reviewers(given: Any) -> tuple[Reviewer, ...]:
    """Return the reviewers, one for each treatment arm, from None, one function or a list of functions."""
    reviewers = () if given is None else tuple(given) if isinstance(given, Sequence) else (given,)
    if isinstance(given, str) or not all(map(callable, reviewers)):
        raise InputError("A reviewer is a function from a request to a verdict. Give one, or a list with one per arm.")
    return reviewers


def in_thread(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Start a function in a daemon thread of its own, and return its future.

    A pool would not do: a reviewer that never returns would hold up other reviews, and the program's exit.
    """
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as cause:
            future.set_exception(cause)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def _resolve(answer: Any, timeout: float | None = None) -> Any:
    """Return the answer. An awaitable one is first run to its end in a new event loop."""
    return asyncio.run(asyncio.wait_for(answer, timeout)) if inspect.isawaitable(answer) else answer
