"""The frozen request of a decision, rebuilt from what was stored."""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from typing import Any

from stepin.live.calls import Call, Request, Turn

_MOST_TURNS = 100


def calls_from(stored: Iterable[Mapping[str, Any]]) -> tuple[Call, ...]:
    return tuple(Call(call["tool"], call["arguments"]) for call in stored)


def request_at(connection: sqlite3.Connection, episode: int, step: int) -> Request:
    row = connection.execute(
        "SELECT calls, features, context, task FROM decisions JOIN episodes ON episode = number "
        "WHERE episode = ? AND step = ?",
        (episode, step),
    ).fetchone()
    features = json.loads(row["features"]) | {"step": step}
    del features["reviews"]  # or an approval would change what later reviewers see
    calls, history = calls_from(json.loads(row["calls"])), history_before(connection, episode, step)
    return Request(calls, features, json.loads(row["context"]), history, row["task"])


def history_before(connection: sqlite3.Connection, episode: int, step: int) -> tuple[Turn, ...]:
    """Parallel calls settle in any order, so each verdict and result says from which step it was known."""
    rows = connection.execute(
        "SELECT calls, iif(settled_before <= :step AND json_extract(review, '$.kind') != 'approve', review, NULL), "
        "iif(recorded_before <= :step, result, 'null') AS result, iif(recorded_before <= :step, error, NULL) AS error "
        "FROM decisions WHERE episode = :episode AND step < :step AND step >= :first ORDER BY step",
        {"episode": episode, "step": step, "first": step - _MOST_TURNS},
    )
    return tuple(_turn(*row) for row in rows)


def _turn(calls_text: str, review_text: str | None, result: str, error: int | None) -> Turn:
    calls, withheld = calls_from(json.loads(calls_text)), None
    if review_text is not None and (review := json.loads(review_text))["kind"] == "replace":
        calls = tuple(Call(call.tool, new) for call, new in zip(calls, review["arguments"], strict=True))
    elif review_text is not None:
        withheld = review["message"]
    return Turn(
        calls, withheld, None if result == "null" else json.loads(result), None if error is None else bool(error)
    )
