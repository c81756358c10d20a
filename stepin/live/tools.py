"""`Trial.tool`, the adapter for plain functions, and what every adapter needs to carry out a decision."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Protocol

from ope.errors import InputError
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.episode import Episode
from stepin.live.reviewing import Pauses


class Episodes(Protocol):
    """What an adapter uses of a `Trial`."""

    @property
    def verdicts(self) -> tuple[str, ...]: ...

    @property
    def current_episode(self) -> Episode: ...


def episode_of(source: Episodes | Episode) -> Episode:
    """Return the episode of a call that is being made now. An adapter may be attached to a trial, or to one episode."""
    return source if isinstance(source, Episode) else source.current_episode


def forbid_replace(trial: Episodes | Episode, because: str) -> None:
    """Raise if the trial's reviewers may say "replace". Adapters call this where they could not carry that out."""
    if "replace" in trial.verdicts:
        raise InputError(
            f'The verdict "replace" cannot be carried out, because {because}. '
            'Give the trial verdicts=["approve", "ask", "block"].'
        )


@contextmanager
def recording_errors(decision: Decision, pauses: Pauses = ()) -> Iterator[None]:
    """Record an exception from the block as the call's error, unless it is a pause, and raise it again."""
    try:
        yield
    except pauses:
        raise
    except BaseException as cause:  # A call that is cancelled, as by its timeout, has failed too.
        decision.record(repr(cause), error=True)
        raise


class _AwaitableMessage(str, Coroutine[Any, Any, str]):
    """A withheld call's message, for a caller that may use it as text, or may await it as it would the tool."""

    def __await__(self) -> Generator[Any, None, str]:
        yield from ()
        return str(self)

    def send(self, value: Any) -> Any:
        raise StopIteration(str(self))

    def throw(self, error: Any, *_: Any) -> Any:
        raise error

    def close(self) -> None:
        pass


def with_review(trial: Episodes, function: Callable[..., Any], key: Callable[..., object] | None) -> Any:
    """Return a wrapper that asks the trial about each call, carries out the decision, and records the result."""
    name = getattr(function, "__name__", type(function).__name__)
    signature = inspect.signature(function)
    parameter_of_kind = {each.kind: each.name for each in signature.parameters.values()}
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InputError(f"{name} is a generator, so a withheld call could not give its message. Return a value.")
    if parameter_of_kind.keys() & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY}:
        forbid_replace(trial, f"{name} takes arguments that have no name")
    # A sync decorator over an async function may return its coroutine, or run it to the end. Only a call shows which.
    wraps_async, has_returned_a_coroutine = _is_async(inspect.unwrap(function, stop=_is_async)), False

    def propose(args: Any, kwargs: Any) -> tuple[Call, object, Callable[[Call], Any]]:
        """Return the proposed call, its key, and a function that runs either that call or its replacement."""
        named = dict(signature.bind(*args, **kwargs).arguments)
        # A method's `self` is not an argument that the agent chose, so the reviewer does not see it.
        receiver = {first: named.pop(first) for first in list(named)[:1] if first in ("self", "cls")}
        extra = named.pop(parameter_of_kind.get(inspect.Parameter.VAR_KEYWORD, ""), {})
        proposed = Call(name, named | extra)

        def run(call: Call) -> Any:
            return function(*args, **kwargs) if call is proposed else function(**receiver, **call.arguments)

        return proposed, key and (name, key(*args, **kwargs)), run

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_returned_a_coroutine
        if wraps_async and has_returned_a_coroutine and asyncio._get_running_loop():
            return async_wrapper(*args, **kwargs)
        call, call_key, run = propose(args, kwargs)
        decision = trial.current_episode.decide(call, key=call_key)
        if decision.call is None:
            may_be_awaited = wraps_async or has_returned_a_coroutine
            return _AwaitableMessage(decision.message) if may_be_awaited else decision.message
        with recording_errors(decision):
            result = run(decision.call)
        if inspect.iscoroutine(result):
            has_returned_a_coroutine = True
            return finish(decision, lambda: result)
        decision.record(result)
        return result

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        call, call_key, run = propose(args, kwargs)
        decision = await trial.current_episode.adecide(call, key=call_key)
        return decision.message if decision.call is None else await finish(decision, partial(run, decision.call))

    async def finish(decision: Decision, start: Callable[[], Any]) -> Any:
        with recording_errors(decision):
            result = await start()
        decision.record(result)
        return result

    return wraps(function)(async_wrapper if _is_async(function) else wrapper)


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
