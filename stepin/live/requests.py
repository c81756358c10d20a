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
        "SELECT calls, iif(settled_before <= :step, review, NULL) AS review, "
        "iif(recorded_before <= :step, result, 'null') AS result, iif(recorded_before <= :step, error, NULL) AS error "
        "FROM decisions WHERE episode = :episode AND step < :step AND step >= :first ORDER BY step",
        {"episode": episode, "step": step, "first": step - _MOST_TURNS},
    )
    turns = []
    for row in rows:
        calls, review = calls_from(json.loads(row["calls"])), json.loads(row["review"] or '{"kind": "approve"}')
        if review["kind"] == "replace":
            calls = tuple(Call(call.tool, new) for call, new in zip(calls, review["arguments"], strict=True))
        withheld = review["message"] if review["kind"] in ("ask", "block") else None
        turns.append(
            Turn(calls, withheld, json.loads(row["result"]), None if row["error"] is None else bool(row["error"]))
        )
    return tuple(turns)
