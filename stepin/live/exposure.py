"""A trial's limits and stop conditions. Their counters are in the database, so they bind every process."""

import sqlite3
from dataclasses import replace

import ope
from ope.diagnostics import Code
from ope.errors import gathered_warnings, warn
from stepin.live.design import Design
from stepin.live.store import Store

# Stop conditions are tested again once the trial has grown by this many episodes or by this share, whichever is more.
_EPISODES_BETWEEN_TESTS = 10
_SHARE_BETWEEN_TESTS = 0.05
_LIMIT = "limit: "  # Part of the stored format: in the column `stopped`, it tells a limit from a stop condition.


def enrol(connection: sqlite3.Connection, design: Design) -> bool:
    """Count a new episode and return True, or return False if the trial has stopped."""
    connection.execute("INSERT OR IGNORE INTO exposure (plan) VALUES (?)", (design.plan_key,))
    limit = design.plan and design.plan.terms.limits.episodes
    if limit and _counters(connection, design)["episodes"] >= limit:
        _stop(connection, design, f"{_LIMIT}{limit:,} episodes")
        return False
    if reviews_have_stopped(connection, design):
        return False
    # `stopped` is cleared because the limit that once stopped the trial may have been raised since.
    connection.execute("UPDATE exposure SET episodes = episodes + 1, stopped = NULL WHERE plan = ?", (design.plan_key,))
    return True


def reviews_have_stopped(connection: sqlite3.Connection, design: Design) -> bool:
    """Return whether the limit on reviews or a stop condition has been reached.

    Either one ends randomization at once. A limit on episodes does not: running episodes are randomized to their end.
    """
    if (design.max_reviews is None and design.plan is None) or (counters := _counters(connection, design)) is None:
        return False
    limits = (design.max_reviews, design.plan.terms.limits.reviews if design.plan else None)
    if reached := [limit for limit in limits if limit is not None and counters["reviews"] >= limit]:
        _stop(connection, design, f"{_LIMIT}{min(reached):,} reviews")
        return True
    return counters["stopped"] is not None and not counters["stopped"].startswith(_LIMIT)


def count_review(connection: sqlite3.Connection, design: Design) -> None:
    connection.execute("UPDATE exposure SET reviews = reviews + 1 WHERE plan = ?", (design.plan_key,))


def check_stop_conditions(store: Store, design: Design) -> None:
    """Test the plan's stop conditions if a test is due, and stop the trial if one is met.

    The tests use always-valid intervals, so repeating them does not raise their error rate.
    """
    if design.plan is None or not design.plan.terms.stop:
        return
    with store.transaction() as connection:
        used = _counters(connection, design)
        if used is None or used["stopped"] or used["episodes"] < max(used["next_look"], _EPISODES_BETWEEN_TESTS):
            return
        next_test = used["episodes"] + max(_EPISODES_BETWEEN_TESTS, int(_SHARE_BETWEEN_TESTS * used["episodes"]))
        connection.execute("UPDATE exposure SET next_look = ? WHERE plan = ?", (next_test, design.plan_key))
        query = (
            "SELECT DISTINCT phase FROM episodes JOIN phases ON phase = name "
            "WHERE enrolled AND json_extract(config, '$.plan') = ?"
        )
        phases = [name for (name,) in connection.execute(query, (design.plan_key,))]
    with gathered_warnings(pass_on=False):
        log = ope.read_log(store.path)  # Asking it to pool the phases would fail if their regimes differ.
    # The test stops at the first running episode, but skips any that has ended and will never have an outcome.
    usable = (log.by_episode("outcome").notna() & ~log.by_episode("episode").isin(log.unsettled)).to_numpy()
    usable = usable & log.by_episode("phase").isin(phases).to_numpy()
    if usable.sum() < 2:
        return
    try:
        reason = design.plan.crossed(replace(log.select(usable), unsettled=frozenset()))
    except ope.LogError as cause:  # For example, no episode has yet recorded the column that a condition names.
        warn(Code.STOP_NOT_TESTED, f"The plan's stop conditions cannot be tested yet. {cause}")
        return
    if reason:
        with store.transaction() as connection:
            _stop(connection, design, reason)


def _counters(connection: sqlite3.Connection, design: Design) -> sqlite3.Row:
    return connection.execute("SELECT * FROM exposure WHERE plan = ?", (design.plan_key,)).fetchone()


def _stop(connection: sqlite3.Connection, design: Design, reason: str) -> None:
    connection.execute("UPDATE exposure SET stopped = coalesce(stopped, ?) WHERE plan = ?", (reason, design.plan_key))
