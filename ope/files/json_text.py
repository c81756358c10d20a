"""JSON whose every fault, past a limit or not, is a JSONDecodeError."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ope.files.limits import MAX_NESTING

_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"


def parse_json(text: str | bytes) -> Any:
    with _one_kind_of_fault():
        return _shallow(json.loads(text))


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts there, and where it ends."""
    with _one_kind_of_fault():
        value, end = json.JSONDecoder().raw_decode(text, start)
        return _shallow(value), end


@contextmanager
def _one_kind_of_fault() -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError) as cause:
        reason = _TOO_DEEP if isinstance(cause, RecursionError) else "a number is too long, or it is not UTF-8"
        raise json.JSONDecodeError(reason, "", 0) from None


def _shallow(value: Any) -> Any:
    level = [[value]]
    for _ in range(MAX_NESTING + 1):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inside for item in items if type(item) in (dict, list)]):
            return value
    raise RecursionError
