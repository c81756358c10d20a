"""Plain functions as tools: `Trial.tool`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ope.errors import InputError
from stepin.adapters.shared import adecide, decide, errors_recorded, refuse_replace
from stepin.live.calls import Call
from stepin.live.decision import Decision
from stepin.live.trial import Trial

_RECEIVERS = ("self", "cls")


def reviewed(trial: Trial, function: Callable[..., Any], key: Callable[..., object] | None) -> Callable[..., Any]:
    signature, name = inspect.signature(function), getattr(function, "__name__", type(function).__name__)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InputError(
            f"{name} is a generator, so a withheld call would have no way to give its message. Return a value."
        )
    if any(each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY) for each in signature.parameters.values()):
        refuse_replace(trial, f"{name} takes arguments that have no name")
    rest = next((each.name for each in signature.parameters.values() if each.kind == each.VAR_KEYWORD), None)

    def proposed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, object, dict[str, Any]]:
        """The call, its key, and any `self`, which is no argument of the agent's."""
        named = dict(signature.bind(*args, **kwargs).arguments)
        receiver = {first: named.pop(first) for first in list(named)[:1] if first in _RECEIVERS}
        more = named.pop(rest, {}) if rest else {}
        return Call(name, named | more), key and (name, key(*args, **kwargs)), receiver

    def run(
        decision: Decision, call: Call, receiver: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        assert decision.call is not None
        return function(*args, **kwargs) if decision.call is call else function(**receiver, **decision.call.arguments)

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        call, its_key, receiver = proposed(args, kwargs)
        if (decision := decide(trial, call, its_key)).call is None:
            return decision.message
        with errors_recorded(decision):
            result = run(decision, call, receiver, args, kwargs)
        decision.record(result)
        return result

    @functools.wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        call, its_key, receiver = proposed(args, kwargs)
        if (decision := await adecide(trial, call, its_key)).call is None:
            return decision.message
        with errors_recorded(decision):
            result = await run(decision, call, receiver, args, kwargs)
        decision.record(result)
        return result

    return awaited if inspect.iscoroutinefunction(function) else plain
