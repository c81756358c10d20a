"""One conversation, in any format."""

import json
import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from ope.files.cells import cell_text, parse_number
from ope.files.times import in_seconds

MOST_TEXT = 20_000


class Malformed(ValueError):
    """One record cannot be read. The rest of its file may be."""


class Event(NamedTuple):
    role: str  # system, user, assistant or tool
    kind: str  # message, call or result
    text: str  # of a call, its arguments
    tool: str = ""
    error: bool = False


@dataclass
class Session:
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


LABELS, NUMBERS = ("model", "task", "task_type", "user", "segment"), ("time", "propensity", "cost", "outcome")


def text_of(value: Any) -> str:
    """Plain content, or the text among its blocks."""
    if isinstance(value, list) and all(
        isinstance(each, str) or (isinstance(each, dict) and "type" in each) for each in value
    ):
        texts = (
            each
            if isinstance(each, str)
            else each.get("text", each.get("content"))
            if "text" in str(each["type"])
            else None
            for each in value
        )
        return "\n".join(text for text in texts if isinstance(text, str))
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def label_of(value: Any) -> str | None:
    return None if value is None or isinstance(value, (dict, list)) else cell_text(value) or None


def number_of(value: Any) -> float | None:
    number = parse_number(value) if isinstance(value, str) else value
    return float(number) if isinstance(number, (int, float)) and abs(number) < math.inf else None


def time_of(value: Any) -> float | None:
    """From ISO 8601, which is UTC unless it says otherwise, or from seconds, milliseconds or nanoseconds since 1970."""
    if (number := number_of(value)) is not None:
        return float(in_seconds(np.array([number]))[0])
    try:
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError):
        return None


def inside(record: Any, *keys: str) -> Any:
    """A nested field, or None."""
    for key in keys:
        record = record.get(key) if isinstance(record, dict) else None
    return record
