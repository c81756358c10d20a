"""A description of a setting that changes when it does, and is the same in every process."""

import functools
import hashlib
import inspect
import re
from types import CodeType
from typing import Any


def described(setting: Any) -> Any:
    """A function is its name and code; what it reads from elsewhere is not seen. An object may give its `config`."""
    if hasattr(setting, "config"):
        return setting.config
    if isinstance(setting, functools.partial):
        plain = [each for each in (*setting.args, *setting.keywords.values()) if isinstance(each, (str, int, float))]
        return [described(setting.func), *plain]
    if hasattr(setting, "probabilities"):
        return re.sub(r"^<(?:\w+\.)*(\w+) object at 0x\w+>$", r"\1", str(setting))
    if not callable(setting):
        return setting
    function = inspect.unwrap(setting if inspect.isroutine(setting) else type(setting).__call__)
    name = getattr(setting, "__name__", type(setting).__name__)
    code = getattr(function, "__code__", None)
    return name if code is None else f"{name} {hashlib.sha256(_text(code).encode()).hexdigest()[:12]}"


def _text(part: Any) -> str:
    if isinstance(part, CodeType):
        return _text((part.co_code, part.co_names, part.co_consts))
    if isinstance(part, frozenset):
        return ascii(sorted(map(_text, part)))
    return ascii(list(map(_text, part)) if isinstance(part, tuple) else part)
