"""Rebuilds a decision's request from the database, so that live, shadow and replayed reviews all see the same one."""

import json
import sqlite3

from ope.log.calls import Call, Request, Turn

_MAX_HISTORY = 100  # decisions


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
        {"episode": episode, "step": step, "first": step - _MAX_HISTORY},
    )
    return tuple(_turn(*row) for row in rows)


def _turn(calls_text: str, review_text: str | None, result_text: str, error: int | None) -> Turn:
    calls = load_calls(calls_text)
    withheld = None
    if review_text and (review := json.loads(review_text))["kind"] == "replace":
        calls = tuple(Call(call.tool, new) for call, new in zip(calls, review["arguments"], strict=True))
    elif review_text:
        withheld = review["message"]
    result = None if result_text == "null" else json.loads(result_text)
    return Turn(calls, withheld, result, None if error is None else bool(error))
