"""Plain functions as tools in a trial: the implementation of `Trial.tool`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ope.errors import InputError
from stepin.live.calls import Call
from stepin.live.decision import recording_errors
from stepin.live.runtime import Runtime


def with_review(runtime: Runtime, function: Callable[..., Any], key: Callable[..., object] | None) -> Any:
    """Return a wrapper that asks the trial about each call, carries out the decision, and records the result."""
    name = getattr(function, "__name__", type(function).__name__)
    signature = inspect.signature(function)
    parameter_of_kind = {each.kind: each.name for each in signature.parameters.values()}
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InputError(f"{name} is a generator, so a withheld call could not give its message. Return a value.")
    if parameter_of_kind.keys() & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY}:
        runtime.design.panel.forbid_replace(f"{name} takes arguments that have no name")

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
        decision = runtime.decide(call, call_key)
        if decision.call is None:
            return decision.message
        with recording_errors(decision):
            result = run(decision.call)
        decision.record(result)
        return result

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        call, call_key, run = propose(args, kwargs)
        decision = await runtime.adecide(call, call_key)
        if decision.call is None:
            return decision.message
        with recording_errors(decision):
            result = await run(decision.call)
        decision.record(result)
        return result

    return functools.wraps(function)(async_wrapper if inspect.iscoroutinefunction(function) else wrapper)
