"""Parse JSON within the limit on nesting. Every failure, an exceeded limit included, is a JSONDecodeError."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ope.files.limits import MAX_NESTING


def parse_json(text: str | bytes) -> Any:
    """Return the one JSON value in `text`."""
    with _raising_decode_errors():
        return _check_nesting(json.loads(text))


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that begins at `start`, and the position where it ends."""
    with _raising_decode_errors():
        value, end = json.JSONDecoder().raw_decode(text, start)
        return _check_nesting(value), end


@contextmanager
def _raising_decode_errors() -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise json.JSONDecodeError(f"it is nested more than {MAX_NESTING} deep", "", 0) from None
    except ValueError:
        raise json.JSONDecodeError("a number is too long, or it is not UTF-8", "", 0) from None


def _check_nesting(value: Any) -> Any:
    """Return `value`, or raise RecursionError if it is nested too deep."""
    level = [[value]]
    for _ in range(MAX_NESTING + 1):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inside for item in items if type(item) in (dict, list)]):
            return value
    raise RecursionError
