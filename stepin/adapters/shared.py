"""Helpers that several adapters use."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ope.diagnostics import Code
from ope.errors import listed, warn
from stepin.live.plain import beginning

T = TypeVar("T")

_MAX_MESSAGES = 60  # of a conversation, in a reviewer's context
_MAX_CHARACTERS = 3_000_000  # of those together, which is within the limit of `Episode.decide`


def warn_of_unseen_tools(names: list[str], fix: str = "") -> None:
    if names:
        message = f"The trial cannot see these tools, so they skip its barrier and its reviews: {listed(names, 20)}."
        warn(Code.UNSEEN_TOOLS, f"{message} {fix}".strip())


def as_context(messages: Sequence[T], describe: Callable[[T], Any] = lambda message: message) -> Any:
    """Return a conversation as a reviewer's context, which is never too large, and has no images in it.

    A long one is cut to its first two messages, which hold the task, and its latest.
    """
    kept = messages if len(messages) <= _MAX_MESSAGES else [*messages[:2], *messages[2 - _MAX_MESSAGES :]]
    parts = [beginning(describe(message), _MAX_CHARACTERS // len(kept))[0] for message in kept]
    return beginning(parts, 2 * _MAX_CHARACTERS)[0]  # This cuts only what the list has made one level too deep.


def referred_to(holder: object, kind: type[T], depth: int = 5) -> Iterator[T]:
    """Yield the objects of this kind that a function names, directly or through the functions that it closes over.

    This finds the agent that a tool runs, unless the tool builds it or looks it up only when it is called.
    """
    inner: list[Any] = []
    if isinstance(holder, kind):
        yield holder
    elif isinstance(holder, partial):
        inner = [holder.func, *holder.args, *holder.keywords.values()]
    elif inspect.ismethod(holder):
        attributes = getattr(holder.__self__, "__dict__", {})
        used = getattr(getattr(holder, "__code__", None), "co_names", ())
        inner = [holder.__self__, holder.__func__, *(attributes[name] for name in used if name in attributes)]
    elif inspect.isfunction(holder):
        with suppress(ValueError):  # A variable of the closure may not have been assigned yet.
            names = inspect.getclosurevars(holder)
            inner = [*names.nonlocals.values(), *(each for each in names.globals.values() if not callable(each))]
    elif isinstance(holder, (dict, list, tuple)):
        inner = [each for each in (holder.values() if isinstance(holder, dict) else holder) if isinstance(each, kind)]
    for each in inner if depth else ():
        yield from referred_to(each, kind, depth - 1)
