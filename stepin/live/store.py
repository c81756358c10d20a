"""The SQL with which a trial writes and consults its file. Each function is a part of its caller's transaction.

`ope.log.live` defines the tables, and has the queries that a reader of the file needs too. An
`episode` is the number of a row in the table `episodes`.
"""

import json
import time
from collections.abc import Mapping, Sequence
from sqlite3 import Connection, Row
from typing import Any

from ope.log.live.requests import load_history, load_request
from ope.log.live.schema import REGIMES_VERSION, STOPS_VERSION, TRIAL

__all__ = ["Connection", "Row", "load_history", "load_request"]

_NEXT_STEP = "(SELECT max(step) + 1 FROM decisions WHERE episode = :episode)"
_THIS_DECISION = "episode = :episode AND step = :step"


def _insert(connection: Connection, table: str, columns: Mapping[str, Any]) -> None:
    connection.execute(
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})", tuple(columns.values())
    )


# The trial and its phases


def count_call_outside_episode(connection: Connection) -> None:
    connection.execute("UPDATE trial SET strays = strays + 1")


def place(connection: Connection) -> str:
    """Return the hash of where the file was created."""
    return connection.execute("SELECT place FROM trial").fetchone()[0]


def add_phase(connection: Connection, name: str, config: str) -> None:
    connection.execute("INSERT OR IGNORE INTO phases VALUES (?, ?)", (name, config))


def phase_config(connection: Connection, name: str) -> dict[str, Any]:
    return json.loads(connection.execute("SELECT config FROM phases WHERE name = ?", (name,)).fetchone()[0])


def declare_lower_is_better(connection: Connection, names: frozenset[str]) -> None:
    """Add the names to "lower_is_better" in the stored configuration of every phase.

    The key is not hashed: a direction does not affect the randomization, so declaring it late must not open a phase.
    """
    for phase, text in connection.execute("SELECT name, config FROM phases").fetchall() if names else ():
        config = json.loads(text)
        config["lower_is_better"] = sorted(names.union(config.get("lower_is_better", ())))
        connection.execute("UPDATE phases SET config = ? WHERE name = ?", (json.dumps(config, sort_keys=True), phase))


def upgrade_for_regimes(connection: Connection) -> None:
    """Bring the file to the version that can hold regimes and named arms."""
    TRIAL.upgrade(connection, REGIMES_VERSION)


# Episodes


def find_episode(connection: Connection, id: str, attempt: int | None) -> Row | None:
    """Return the row of this attempt, or of the latest attempt if `attempt` is None."""
    query = "SELECT * FROM episodes WHERE id = ? AND attempt = coalesce(?, attempt) ORDER BY attempt DESC LIMIT 1"
    return connection.execute(query, (id, attempt)).fetchone()


def latest_episode(connection: Connection) -> Row | None:
    return connection.execute("SELECT * FROM episodes ORDER BY number DESC LIMIT 1").fetchone()


def add_episode(connection: Connection, **columns: Any) -> Row:
    _insert(connection, "episodes", columns)
    return connection.execute("SELECT * FROM episodes WHERE number = last_insert_rowid()").fetchone()


def count_attempts(connection: Connection, id: str) -> int:
    return connection.execute("SELECT count(*) FROM episodes WHERE id = ?", (id,)).fetchone()[0]


def any_episode_lacks_outcomes(connection: Connection) -> bool:
    return connection.execute("SELECT 1 FROM episodes WHERE outcomes IS NULL").fetchone() is not None


def mark_open(connection: Connection, episode: int, host: str, pid: int) -> None:
    """Record which process runs the episode. The death of that process counts as the episode's crash."""
    connection.execute("UPDATE episodes SET state = 'open', host = ?, pid = ? WHERE number = ?", (host, pid, episode))


def mark_ended(connection: Connection, episode: int, state: str, unlogged: int) -> None:
    query = "UPDATE episodes SET state = ?, unlogged = unlogged + ? WHERE number = ?"
    connection.execute(query, (state, unlogged, episode))


def count_unlogged(connection: Connection, episode: int) -> None:
    connection.execute("UPDATE episodes SET unlogged = unlogged + 1 WHERE number = ?", (episode,))


def mark_replayed(connection: Connection, episode: int) -> None:
    connection.execute("UPDATE episodes SET replayed = 1 WHERE number = ?", (episode,))


def set_outcomes(connection: Connection, episode: int, outcomes: Mapping[str, float]) -> None:
    connection.execute("UPDATE episodes SET outcomes = ? WHERE number = ?", (json.dumps(outcomes), episode))


# Decisions


def decision_with_key(connection: Connection, episode: int, key: str) -> Row | None:
    return connection.execute("SELECT * FROM decisions WHERE episode = ? AND key = ?", (episode, key)).fetchone()


def decision_at(connection: Connection, episode: int, step: int) -> Row | None:
    return connection.execute("SELECT * FROM decisions WHERE episode = ? AND step = ?", (episode, step)).fetchone()


def decisions_without_result(connection: Connection, episode: int) -> list[Row]:
    query = "SELECT step, arm, calls, review FROM decisions WHERE episode = ? AND result IS NULL ORDER BY step"
    return connection.execute(query, (episode,)).fetchall()


def keys_of(connection: Connection, id: str) -> set[str]:
    """Return the keys of the decisions in every attempt of this episode."""
    query = "SELECT key FROM decisions JOIN episodes ON number = episode WHERE id = ?"
    return {key for (key,) in connection.execute(query, (id,))}


def progress(connection: Connection, episode: int, signature: str) -> tuple[int, dict[str, int], str | None]:
    """Return the next step, the running counts, and the message of any rest-of-episode block on these calls."""
    step, errors, repeats, reviews, block = connection.execute(
        "SELECT count(*), total(error), total(signature = :signature), total(arm > 0), "
        "max(iif(lasting AND signature = :signature, review, NULL)) FROM decisions WHERE episode = :episode",
        {"episode": episode, "signature": signature},
    ).fetchone()
    counts = {"errors": int(errors), "repeats": int(repeats), "reviews": int(reviews)}
    return step, counts, block and json.loads(block)["message"]


def eligible_decisions(connection: Connection, episode: int) -> list[Row]:
    query = "SELECT step, features, calls FROM decisions WHERE episode = ? AND eligible ORDER BY step"
    return connection.execute(query, (episode,)).fetchall()


def drawn_arms(connection: Connection, episode: int) -> list[Row]:
    """Return the `arm`, `eligible` and `review` of each of the episode's decisions."""
    return connection.execute("SELECT arm, eligible, review FROM decisions WHERE episode = ?", (episode,)).fetchall()


def add_decision(connection: Connection, **columns: Any) -> None:
    _insert(connection, "decisions", columns | {"made": time.time()})


def save_review(connection: Connection, episode: int, step: int, review: str, lasting: bool) -> str | None:
    """Store a decision's review and return None. If it has one that was not cancelled, return that, and keep it."""
    values = {"episode": episode, "step": step, "review": review, "lasting": lasting}
    update = f"UPDATE decisions SET review = :review, lasting = :lasting, settled_before = {_NEXT_STEP}"
    is_open = "(review IS NULL OR json_extract(review, '$.status') = 'cancelled')"
    if connection.execute(f"{update} WHERE {_THIS_DECISION} AND {is_open}", values).rowcount:
        return None
    return connection.execute(f"SELECT review FROM decisions WHERE {_THIS_DECISION}", values).fetchone()[0]


def save_result(
    connection: Connection, episode: int, step: int, result: str, error: bool, proximal: float | None, is_retry: bool
) -> bool:
    """Store a call's result, and return whether it was.

    Reviewers may have seen an earlier one, so that is kept, unless it was a retried error.
    """
    changed = connection.execute(
        f"UPDATE decisions SET result = :result, error = :error, proximal = :proximal, recorded_before = {_NEXT_STEP} "
        f"WHERE {_THIS_DECISION} AND (result IS NULL OR (:is_retry AND error AND NOT :error))",
        {
            "episode": episode,
            "step": step,
            "result": result,
            "error": error,
            "proximal": proximal,
            "is_retry": is_retry,
        },
    )
    return changed.rowcount > 0


def save_shadow(connection: Connection, episode: int, step: int, arm: int, review: str) -> None:
    """Store a shadow verdict, unless this decision already has one for this arm."""
    connection.execute("INSERT OR IGNORE INTO shadows VALUES (?, ?, ?, ?)", (episode, step, arm, review))


# Regimes


def unfilled_block(connection: Connection, task: str, phase: str) -> tuple[int, list[int]] | None:
    """Return the number and the remaining regimes of the task's block that still has room, if there is one."""
    query = "SELECT number, pending FROM blocks WHERE task = ? AND phase = ? AND pending != '[]'"
    row = connection.execute(query, (task, phase)).fetchone()
    return row and (row["number"], json.loads(row["pending"]))


def next_block(connection: Connection, task: str) -> int:
    return connection.execute("SELECT coalesce(max(number) + 1, 0) FROM blocks WHERE task = ?", (task,)).fetchone()[0]


def save_block(connection: Connection, task: str, number: int, phase: str, pending: Sequence[int]) -> None:
    connection.execute("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?)", (task, number, phase, json.dumps(pending)))


def save_regime(connection: Connection, episode: int, regime: int, block: int) -> None:
    connection.execute("INSERT INTO regimes VALUES (?, ?, ?)", (episode, regime, block))


def regime_of(connection: Connection, episode: int) -> int:
    return connection.execute("SELECT regime FROM regimes WHERE episode = ?", (episode,)).fetchone()[0]


def save_regime_probabilities(connection: Connection, episode: int, step: int, table: Sequence[Any]) -> None:
    connection.execute("INSERT INTO regime_probabilities VALUES (?, ?, ?)", (episode, step, json.dumps(table)))


# Limits. `plan` is a plan's hash, or "" for a trial that has none.


def exposure(connection: Connection, plan: str) -> Row | None:
    return connection.execute("SELECT * FROM exposure WHERE plan = ?", (plan,)).fetchone()


def add_exposure(connection: Connection, plan: str) -> None:
    connection.execute("INSERT OR IGNORE INTO exposure (plan) VALUES (?)", (plan,))


def count_episode(connection: Connection, plan: str) -> None:
    # `stopped` is cleared because the limit that once stopped the trial may have been raised since.
    connection.execute("UPDATE exposure SET episodes = episodes + 1, stopped = NULL WHERE plan = ?", (plan,))


def count_review(connection: Connection, plan: str) -> None:
    connection.execute("UPDATE exposure SET reviews = reviews + 1 WHERE plan = ?", (plan,))


def stop(connection: Connection, plan: str, reason: str) -> None:
    connection.execute("UPDATE exposure SET stopped = coalesce(stopped, ?) WHERE plan = ?", (reason, plan))


def set_next_look(connection: Connection, plan: str, episodes: int) -> None:
    connection.execute("UPDATE exposure SET next_look = ? WHERE plan = ?", (episodes, plan))


# Stop conditions


def stop_totals(connection: Connection, plan: str) -> dict[str, Any]:
    """Return the running totals of the plan's stop conditions. This adds their tables if the file lacks them."""
    TRIAL.upgrade(connection, STOPS_VERSION)
    row = connection.execute("SELECT totals FROM stop_totals WHERE plan = ?", (plan,)).fetchone()
    return json.loads(row[0]) if row else {}


def save_stop_totals(connection: Connection, plan: str, totals: Mapping[str, Any]) -> None:
    connection.execute("INSERT OR REPLACE INTO stop_totals VALUES (?, ?)", (plan, json.dumps(totals)))


def episodes_after(connection: Connection, plan: str, episode: int, limit: int) -> list[Row]:
    """Return the plan's enrolled episodes that started after this one, in order."""
    return connection.execute(
        "SELECT * FROM episodes WHERE number > ? AND enrolled AND phase IN "
        "(SELECT name FROM phases WHERE json_extract(config, '$.plan') = ?) ORDER BY number LIMIT ?",
        (episode, plan, limit),
    ).fetchall()


def episodes_to_recount(connection: Connection, plan: str, limit: int) -> list[Row]:
    """Return counted episodes that may have changed, the most urgent first, each with what it has `counted`."""
    return connection.execute(
        "SELECT episodes.*, counted FROM stop_episodes JOIN episodes ON number = episode "
        "WHERE plan = ? AND recount IS NOT NULL ORDER BY recount LIMIT ?",
        (plan, limit),
    ).fetchall()


def save_counted(connection: Connection, plan: str, episode: int, counted: Mapping[str, Any], again: bool) -> None:
    """Record what an episode has added to the totals, and whether to look at it `again` even if no outcome arrives."""
    values = (episode, plan, json.dumps(counted), time.time() if again else None)
    connection.execute("INSERT OR REPLACE INTO stop_episodes VALUES (?, ?, ?, ?)", values)


def add_to_cluster(
    connection: Connection, plan: str, result: str, cluster: str, episodes: int, total: float
) -> tuple[int, float]:
    """Add to a cluster's number of episodes and its total of one result, and return the new values of both."""
    return connection.execute(
        "INSERT INTO stop_clusters VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
        "SET episodes = episodes + excluded.episodes, total = total + excluded.total RETURNING episodes, total",
        (plan, result, cluster, episodes, total),
    ).fetchall()[0]
