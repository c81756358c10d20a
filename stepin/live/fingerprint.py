"""Fingerprints of a trial's settings, which are hashed to name its phase."""

import functools
import hashlib
import inspect
import re
from types import CodeType
from typing import Any


def fingerprint(setting: Any) -> Any:
    """Return a description that changes when the setting does, and is the same in every process.

    An object that has a `config` is described by that. A function is described by its name and compiled code, so a
    change to a value that it reads from elsewhere, such as a global prompt, goes unnoticed.
    """
    if hasattr(setting, "config"):
        return setting.config
    if isinstance(setting, functools.partial):
        plain = [each for each in (*setting.args, *setting.keywords.values()) if isinstance(each, (str, int, float))]
        return [fingerprint(setting.func), *plain]
    if hasattr(setting, "probabilities"):
        return re.sub(r"^<(?:\w+\.)*(\w+) object at 0x\w+>$", r"\1", str(setting))
    if not callable(setting):
        return setting
    function = inspect.unwrap(setting if inspect.isroutine(setting) else type(setting).__call__)
    name = getattr(setting, "__name__", type(setting).__name__)
    code = getattr(function, "__code__", None)
    return name if code is None else f"{name} {hashlib.sha256(_code_text(code).encode()).hexdigest()[:12]}"


def _code_text(part: Any) -> str:
    """Return compiled code as text that does not depend on its file, its line numbers or the order of a set."""
    if isinstance(part, CodeType):
        return _code_text((part.co_code, part.co_names, part.co_consts))
    if isinstance(part, frozenset):
        return ascii(sorted(map(_code_text, part)))
    return ascii(list(map(_code_text, part)) if isinstance(part, tuple) else part)
