"""`Trial.tool`, the adapter for plain functions, and what every adapter needs to carry out a decision."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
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


def with_review(trial: Episodes, function: Callable[..., Any], key: Callable[..., object] | None) -> Any:
    """Return a wrapper that asks the trial about each call, carries out the decision, and records the result."""
    name = getattr(function, "__name__", type(function).__name__)
    signature = inspect.signature(function)
    parameter_of_kind = {each.kind: each.name for each in signature.parameters.values()}
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InputError(f"{name} is a generator, so a withheld call could not give its message. Return a value.")
    if parameter_of_kind.keys() & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY}:
        forbid_replace(trial, f"{name} takes arguments that have no name")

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
        call, call_key, run = propose(args, kwargs)
        decision = trial.current_episode.decide(call, key=call_key)
        if decision.call is None:
            return decision.message
        with recording_errors(decision):
            result = run(decision.call)
        decision.record(result)
        return result

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        call, call_key, run = propose(args, kwargs)
        decision = await trial.current_episode.adecide(call, key=call_key)
        if decision.call is None:
            return decision.message
        with recording_errors(decision):
            result = await run(decision.call)
        decision.record(result)
        return result

    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    return wraps(function)(async_wrapper if is_async else wrapper)
