"""The errors and warnings that report a problem with the input, and helpers for writing their messages."""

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
    """Bad input of any kind. The message gives the cause and the fix.

    It is the base class of `LogError` and `PolicyError`. The command line prints its message and exits with status 2.

    Examples:
        >>> import ope
        >>> try:
        ...     ope.read_log("no-such-file.csv")
        ... except ope.InputError as error:
        ...     print(type(error).__name__)
        LogError
    """


class LogError(InputError):
    """A log is malformed, or lacks what an analysis needs.

    If a particular row is at fault, the message names the file and the row.

    Examples:
        >>> import ope, pandas as pd
        >>> rows = pd.DataFrame({"episode": [0, 1], "assigned": [0, 1], "propensity": [0.5, 7], "outcome": 1})
        >>> try:
        ...     ope.read_log(rows)
        ... except ope.LogError as error:
        ...     print("propensity" in str(error))
        True
    """


class PolicyError(LogError):
    """A policy cannot be read, returns invalid probabilities, or uses an arm that the log could not have drawn.

    Examples:
        >>> import ope, pandas as pd
        >>> rows = pd.DataFrame({"episode": [0, 1], "assigned": [0, 1], "propensity": 0.5, "outcome": 1})
        >>> try:
        ...     ope.evaluate(ope.read_log(rows), {"mine": "a string is not a policy"})
        ... except ope.PolicyError:
        ...     print("refused")
        refused
    """


class LogWarning(UserWarning):
    """A result was produced, but something about the log limits what it means.

    Attributes:
        code: A stable name for the cause, such as "low_ess". docs/diagnostics.md lists the codes. Programs should
            test the code, because the message may be reworded.

    Examples:
        >>> import warnings, ope, pandas as pd
        >>> rows = pd.DataFrame({"episode": range(200), "assigned": 1, "propensity": 0.5, "outcome": 1})
        >>> with warnings.catch_warnings(record=True, action="always", category=ope.LogWarning) as caught:
        ...     log = ope.read_log(rows)
        >>> [each.message.code for each in caught if each.category is ope.LogWarning]
        ['propensity_mismatch']
    """

    code: str = ""


# The (list, pass_on) pair of each `gathered_warnings` block that is open, from the outermost to the innermost.
_GATHERING: ContextVar[tuple[tuple[list[Diagnostic], bool], ...]] = ContextVar("gathering", default=())


def warn(code: Code, message: str, subject: object = None) -> None:
    """Issue a `LogWarning` that points at the user's own call, and record it in any enclosing `gathered_warnings`."""
    diagnostic = Diagnostic(code, message, subject)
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
    """Yield a list that collects the block's distinct warnings. With `pass_on=False`, they are also silenced.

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
    """Wrap the imports of an optional extra, so that a missing module gives the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as cause:
        raise ModuleNotFoundError(
            f"This needs {cause.name}. Run: pip install 'stepin[{extra}]'", name=cause.name
        ) from None


def printable(text: object) -> str:
    """Return text with its control characters escaped, so that a user's data cannot send codes to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def shown(value: object, limit: int = 60) -> str:
    """Return a user's value for use in a message: quoted, escaped, and cut to `limit` characters."""
    text = str(value)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def listed(values: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` values for use in a message, such as "'a', 'b' and 3 more", or "none" if empty."""
    names = [shown(value) for value in values]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest if names else "none"


def too_new(version: object, latest: int) -> str:
    """Return the message for a file that a later stepin wrote. It goes after the file's name."""
    return f"has format version {version}, and this stepin reads up to {latest}. Upgrade stepin."


def choices(unknown: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name nearest to an unknown one, or lists them if none is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(unknown.lower()[:100], list(by_lower), n=1)
    if nearest:
        return f"Did you mean {shown(by_lower[nearest[0]])}?"
    return f"Choose from: {listed(by_lower.values(), limit=15)}."
