"""The counts on a running trial's page. SQLite does the adding up, so the decisions are never loaded."""

import json
from collections import Counter
from sqlite3 import Connection
from typing import Any

from ope.log.live.requests import load_calls
from ope.log.live.snapshot import episode_state

_LATEST = 10  # objections
_MAX_CHARACTERS = 400  # of each one's call and message
_OF_PHASE = "JOIN episodes ON number = episode WHERE phase = :phase"
_REVIEWS = f"SELECT review, 0 AS shadow FROM decisions {_OF_PHASE} AND arm > 0"
_SHADOWS = f"SELECT review, 1 AS shadow FROM shadows {_OF_PHASE}"


def summarize(connection: Connection, phase: str, plan: str) -> dict[str, Any]:
    """Return the state of one phase. `plan` is the key of its limits, which all the phases of that plan share."""

    def select(query: str) -> list[Any]:
        return connection.execute(query, {"phase": phase, "plan": plan, "latest": _LATEST}).fetchall()

    episodes = Counter(
        "other phase" if row["phase"] != phase else episode_state(row) if row["enrolled"] else "after stop"
        for row in connection.execute("SELECT * FROM episodes")
    )
    ((unlogged, outcomes_size),) = select(
        "SELECT coalesce(sum(unlogged), 0), total(length(outcomes)) FROM episodes WHERE phase = :phase"
    )
    status = "coalesce(json_extract(review, '$.status'), 'pending')"
    kind = f"iif({status} = 'reviewed', json_extract(review, '$.kind'), {status})"
    counted = select(f"SELECT shadow, {kind}, count(*) FROM ({_REVIEWS} UNION ALL {_SHADOWS}) GROUP BY 1, 2")
    costs = f"({_REVIEWS} UNION ALL {_SHADOWS}), json_each(review, '$.costs')"
    objections = select(
        f"SELECT id, step, calls, review FROM decisions {_OF_PHASE} AND arm > 0 "
        f"AND {kind} IN ('block', 'ask', 'replace') ORDER BY decisions.rowid DESC LIMIT :latest"
    )
    ((calls, eligible, reviewed),) = select(
        f"SELECT count(*), count(nullif(eligible, 0)), count(nullif(arm, 0)) FROM decisions {_OF_PHASE}"
    )
    used = select("SELECT episodes, reviews, stopped FROM exposure WHERE plan = :plan")
    return {
        "episodes": episodes,
        "calls": {"all": calls, "eligible": eligible, "treated": reviewed, "unlogged": unlogged},
        "revision": (episodes, outcomes_size),  # It changes whenever the gains could. Outcomes are only ever added.
        "reviews": Counter({kind: count for shadow, kind, count in counted if not shadow}),
        "shadows": Counter({kind: count for shadow, kind, count in counted if shadow}),
        "spending": select(f"SELECT key, total(value * NOT shadow), total(value * shadow) FROM {costs} GROUP BY key"),
        "used": dict(used[0]) if used else {"episodes": 0, "reviews": 0, "stopped": None},
        "objections": [_objection(*row) for row in objections],
    }


def _objection(episode: str, step: int, calls: str, review: str) -> dict[str, Any]:
    verdict = json.loads(review)
    call = "; ".join(f"{each.tool}({json.dumps(each.arguments, ensure_ascii=False)})" for each in load_calls(calls))
    said = verdict["message"] or (json.dumps(verdict["arguments"], ensure_ascii=False) if verdict["arguments"] else "")
    return {"episode": episode, "step": step, "kind": verdict["kind"], "call": _cut(call), "said": _cut(said)}


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
