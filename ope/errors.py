"""What stepin raises and warns about when the input, not the program, is at fault."""

import difflib
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from ope.diagnostics import Code, Diagnostic

_PACKAGES = tuple(str(Path(__file__).parents[1] / name) + "/" for name in ("ope", "policies", "sim", "stepin"))


class InputError(ValueError):
    """Bad input of any kind. The message gives the cause and the fix."""


class LogError(InputError):
    """A log is malformed, or cannot answer the question put to it."""


class PolicyError(LogError):
    """A policy cannot be read, or the log cannot score it."""


class LogWarning(UserWarning):
    """A result was produced, but something about the log limits what it means.

    Attributes:
        code: A stable name for the cause, such as "low_ess". docs/diagnostics.md lists the codes.
    """

    code: str = ""


_GATHERING: ContextVar[tuple[tuple[list[Diagnostic], bool], ...]] = ContextVar("gathering", default=())


def warn(code: Code, message: str) -> None:
    """Give a `LogWarning` at the user's own call, and tell any enclosing `gathered_warnings` of it."""
    diagnostic = Diagnostic(code, message)
    for gathered, pass_on in reversed(_GATHERING.get()):
        if diagnostic not in gathered:
            gathered.append(diagnostic)
        if not pass_on:
            return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGES):
        frame, level = frame.f_back, level + 1
    warning = LogWarning(printable(message))
    warning.code = code.value
    warnings.warn(warning, stacklevel=level)


@contextmanager
def gathered_warnings(pass_on: bool = True) -> Iterator[list[Diagnostic]]:
    """Collect the distinct warnings of the block, and silence them unless `pass_on` is set.

    Unlike `warnings.catch_warnings`, this is safe to use beside other threads.
    """
    gathered: list[Diagnostic] = []
    token = _GATHERING.set((*_GATHERING.get(), (gathered, pass_on)))
    try:
        yield gathered
    finally:
        _GATHERING.reset(token)


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an optional extra."""
    try:
        yield
    except ModuleNotFoundError as cause:
        raise ModuleNotFoundError(
            f"This needs {cause.name}. Run: pip install 'stepin[{extra}]'", name=cause.name
        ) from None


def printable(text: object) -> str:
    """Users' text cannot send control codes to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def shown(value: object, limit: int = 60) -> str:
    """A user's value for a message: quoted, escaped and short."""
    text = str(value)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def listed(values: Iterable[object], limit: int = 8) -> str:
    names = [shown(value) for value in values]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest if names else "none"


def too_new(version: object, latest: int) -> str:
    """What follows a file's name when a later stepin wrote it."""
    return f"has format version {version}, and this stepin reads up to {latest}. Upgrade stepin."


def choices(unknown: str, known: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest known one, or else the list."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(unknown.lower()[:100], list(by_lower), n=1)
    if nearest:
        return f"Did you mean {shown(by_lower[nearest[0]])}?"
    return f"Choose from: {listed(by_lower.values(), limit=15)}."
