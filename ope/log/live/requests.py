"""Rebuilds a decision's request from the database, so that live, shadow and replayed reviews all see the same one."""

import json
import sqlite3
from typing import Any

from ope.log.calls import Call, Request, Turn

MAX_HISTORY = 100  # decisions


def load_calls(text: str) -> tuple[Call, ...]:
    return tuple(Call(call["tool"], call["arguments"]) for call in json.loads(text))


def load_request(connection: sqlite3.Connection, episode: int, step: int) -> Request:
    """Return what a reviewer of this stored decision sees."""
    calls, features, context, task = connection.execute(
        "SELECT calls, features, context, task FROM decisions JOIN episodes ON episode = number "
        "WHERE episode = ? AND step = ?",
        (episode, step),
    ).fetchone()
    history = load_history(connection, episode, step)
    features = json.loads(features) | {"step": step}
    del features["reviews"]  # Otherwise even an approval would change what later reviewers see.
    return Request(load_calls(calls), features, json.loads(context), history, task)


def load_history(connection: sqlite3.Connection, episode: int, step: int) -> tuple[Turn, ...]:
    """Return the decisions before `step`, with only the verdicts and results that were known at that step.

    Parallel calls finish in any order, so each verdict and result is stored with the first step that could know it.
    """
    rows = connection.execute(
        "SELECT calls, iif(settled_before <= :step AND json_extract(review, '$.kind') != 'approve', review, NULL), "
        "iif(recorded_before <= :step, result, 'null') AS result, iif(recorded_before <= :step, error, NULL) AS error "
        "FROM decisions WHERE episode = :episode AND step < :step AND step >= :first ORDER BY step",
        {"episode": episode, "step": step, "first": step - MAX_HISTORY},
    )
    return tuple(
        load_turn(calls, review and json.loads(review), None if result == "null" else json.loads(result), error)
        for calls, review, result, error in rows
    )


def load_turn(calls_text: str, review: dict[str, Any] | None, result: Any, error: int | None) -> Turn:
    """Return an earlier decision as a reviewer sees it. `review` is the stored verdict that was followed, if any."""
    calls = load_calls(calls_text)
    withheld = None
    if review and review["kind"] == "replace":
        calls = tuple(Call(call.tool, new) for call, new in zip(calls, review["arguments"], strict=True))
    elif review and review["kind"] != "approve":
        withheld = review["message"]
    return Turn(calls, withheld, result, None if error is None else bool(error))
