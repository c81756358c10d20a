"""`Session`, the common form of every trace format, and helpers that read its fields from JSON values."""

import json
import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from ope.files.cells import cell_text, parse_number
from ope.files.times import in_seconds

Fields = dict[str, Any]  # a JSON object


class Malformed(ValueError):
    """Raised when one record cannot be read. The rest of its file may still be readable."""


class Event(NamedTuple):
    """One message, tool call or tool result."""

    role: str  # system, user, assistant or tool
    kind: str  # message, call or result
    text: str  # for a call, its arguments
    tool: str = ""
    error: bool = False


@dataclass
class Session:
    """One conversation. The arena's database hashes these field names, so they must not change."""

    session: str
    format: str
    events: list[Event] = field(default_factory=list)
    model: str | None = None
    task: str | None = None
    task_type: str | None = None
    user: str | None = None
    segment: str | None = None
    time: float | None = None  # seconds since 1970
    propensity: float | None = None
    cost: float | None = None
    outcome: float | None = None

    @property
    def calls(self) -> int:
        """The number of tool calls."""
        return sum(event.kind == "call" for event in self.events)

    @property
    def errors(self) -> int:
        """The number of results that are errors."""
        return sum(event.error for event in self.events)


LABELS = ("model", "task", "task_type", "user", "segment")
NUMBERS = ("time", "propensity", "cost", "outcome")


def text_of(value: Any) -> str:
    """Return a message's content as text: a string as it is, the text among a list of blocks, or else its JSON."""
    if isinstance(value, list):
        blocks = [{"type": "text", "text": each} if isinstance(each, str) else each for each in value]
        if all(isinstance(block, dict) and "type" in block for block in blocks):
            texts = (first_of(block, "text", "content") for block in blocks if "text" in str(block["type"]))
            return "\n".join(text for text in texts if isinstance(text, str))
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def label_of(value: Any) -> str | None:
    """Return a scalar as text, or None if the value is empty or is not a scalar."""
    return None if value is None or isinstance(value, (dict, list)) else cell_text(value) or None


def number_of(value: Any) -> float | None:
    """Return a finite number, which may be written as text, or None for any other value."""
    number = parse_number(value) if isinstance(value, str) else value
    return float(number) if isinstance(number, (int, float)) and abs(number) < math.inf else None


def time_of(value: Any) -> float | None:
    """Return a time in seconds since 1970, or None if it cannot be read.

    It may be in ISO 8601, which is UTC unless it says otherwise, or a count of seconds, milliseconds or finer units.
    """
    if (number := number_of(value)) is not None:
        return float(in_seconds(np.array([number]))[0])
    try:
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError):
        return None


def first_of(record: Fields, *keys: str) -> Any:
    """Return the value of the first of these keys that the record has, or None."""
    for key in keys:
        if key in record:
            return record[key]
    return None


def nested(record: Any, *keys: str) -> Any:
    """Return the field at a path of keys, or None if any part of the path is missing."""
    for key in keys:
        record = record.get(key) if isinstance(record, dict) else None
    return record


# The function that reads each of a session's optional fields from a JSON value.
PARSERS: dict[str, Any] = dict.fromkeys(LABELS, label_of) | dict.fromkeys(NUMBERS, number_of) | {"time": time_of}
