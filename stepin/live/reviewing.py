"""Asking a reviewer, within its deadline, and what counts if it fails."""

import asyncio
import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from ope.errors import InputError, shown
from stepin.live.calls import Request, Reviewer, Verdict

logger = logging.getLogger("stepin")
_FAILED = "This call could not be reviewed, so it was not run."


@dataclass(frozen=True)
class Review:
    verdict: Verdict
    status: str = "reviewed"  # or timeout, error or cancelled, when the verdict is the fallback

    def stored(self, clean: Callable[[Any], Any]) -> dict[str, Any]:
        said = {name: clean(getattr(self.verdict, name)) for name in ("message", "arguments")}
        costs = {str(name): float(amount) for name, amount in self.verdict.costs.items()}
        return said | {
            "kind": self.verdict.kind,
            "rest_of_episode": self.verdict.rest_of_episode,
            "costs": costs,
            "status": self.status,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Review":
        return cls(Verdict(**{name: value for name, value in stored.items() if name != "status"}), stored["status"])


@dataclass(frozen=True)
class Panel:
    """The reviewers, one for each treatment arm, and the terms on which they are asked."""

    reviewers: tuple[Reviewer, ...]
    timeout: float | None
    fallback: str
    verdicts: tuple[str, ...]
    clean: Callable[[Any], Any]

    def review(self, arm: int, request: Request, lets_through: tuple[type[Exception], ...] = ()) -> Review:
        reviewer, start = self.reviewers[arm - 1], time.monotonic()
        try:
            if self.timeout is None:
                answer: Any = reviewer(request)
                answer = in_thread(lambda: _completed(answer)).result() if inspect.isawaitable(answer) else answer
            elif wait([future := in_thread(lambda: _completed(reviewer(request), self.timeout))], self.timeout).done:
                answer = future.result()
            else:
                raise TimeoutError
            return self._heard(answer, request, start)
        except lets_through:
            raise
        except Exception as cause:
            return self._failed(cause, start)

    async def areview(self, arm: int, request: Request, lets_through: tuple[type[Exception], ...] = ()) -> Review:
        reviewer, start = self.reviewers[arm - 1], time.monotonic()
        try:
            async with asyncio.timeout(self.timeout):
                answer: Any = await asyncio.wrap_future(in_thread(lambda: reviewer(request)))
                answer = await answer if inspect.isawaitable(answer) else answer
            return self._heard(answer, request, start)
        except lets_through:
            raise
        except Exception as cause:
            return self._failed(cause, start)

    def unheard(self, status: str, start: float) -> Review:
        message = _FAILED * (self.fallback == "block")
        return Review(Verdict(self.fallback, message, costs={"seconds": time.monotonic() - start}), status)

    def _failed(self, cause: Exception, start: float) -> Review:
        status = "timeout" if isinstance(cause, TimeoutError) else "error"
        logger.warning("A review failed, so its fallback is to %s: %s", self.fallback, self.clean(repr(cause)))
        return self.unheard(status, start)

    def _heard(self, answer: Any, request: Request, start: float) -> Review:
        verdict = Verdict(answer) if isinstance(answer, str) else answer
        if not isinstance(verdict, Verdict):
            raise InputError(f'The reviewer returned {shown(answer)}. Return a verdict, as in Verdict("approve").')
        if verdict.kind not in self.verdicts:
            raise InputError(f"The reviewer said {verdict.kind!r}, which is not among the trial's `verdicts`.")
        costs = {"seconds": time.monotonic() - start, **verdict.costs}
        if verdict.arguments is None:
            return Review(replace(verdict, costs=costs))
        each = [verdict.arguments] if isinstance(verdict.arguments, Mapping) else list(verdict.arguments)
        if len(each) != len(request.calls) or not all(isinstance(arguments, Mapping) for arguments in each):
            raise InputError(f"A replacement needs a dict of arguments for each of the {len(request.calls)} calls.")
        self.clean(each)  # so that what cannot be stored fails here
        if each == [call.arguments for call in request.calls]:
            return Review(Verdict("approve", costs=costs))
        return Review(replace(verdict, arguments=each, costs=costs))


def in_thread(work: Callable[[], Any]) -> Future[Any]:
    """A thread of its own, since one that never returns must hold up neither other reviews nor the program's exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as cause:
            future.set_exception(cause)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def _completed(answer: Any, timeout: float | None = None) -> Any:
    async def awaited(pending: Awaitable[Any]) -> Any:
        return await asyncio.wait_for(pending, timeout)

    return asyncio.run(awaited(answer)) if inspect.isawaitable(answer) else answer
