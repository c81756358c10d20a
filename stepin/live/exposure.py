"""The limits and stop conditions of a trial, shared by every process that writes its file."""

import sqlite3
from dataclasses import replace

import ope
from ope.diagnostics import Code
from ope.errors import gathered_warnings, warn
from stepin.live.design import Design
from stepin.live.store import Store

_LEAST_GAP, _GAP_SHARE = 10, 0.05  # episodes between looks at the stop conditions


def _limits(design: Design) -> tuple[int | None, int | None]:
    planned = design.plan.terms.limits if design.plan else None
    reviews = [limit for limit in (design.max_reviews, planned.reviews if planned else None) if limit is not None]
    return planned.episodes if planned else None, min(reviews, default=None)


def enrol(connection: sqlite3.Connection, design: Design) -> bool:
    """Whether a new episode is part of the trial."""
    connection.execute("INSERT OR IGNORE INTO exposure (plan) VALUES (?)", (design.plan_key,))
    used, most = _used(connection, design), _limits(design)[0]
    if most is not None and used["episodes"] >= most:
        _stop(connection, design, f"limit: {most:,} episodes")
        return False
    if out_of_reviews(connection, design):
        return False
    change = "episodes = episodes + 1, stopped = NULL"  # a limit that stopped it may have been raised
    connection.execute(f"UPDATE exposure SET {change} WHERE plan = ?", (design.plan_key,))
    return True


def out_of_reviews(connection: sqlite3.Connection, design: Design) -> bool:
    """Episodes in flight run to their end past a limit on episodes, but not past one on reviews or a stop condition."""
    most = _limits(design)[1]
    if most is None and design.plan is None:
        return False
    used = _used(connection, design)
    if used is None:
        return False
    if most is not None and used["reviews"] >= most:
        _stop(connection, design, f"limit: {most:,} reviews")
        return True
    return used["stopped"] is not None and not used["stopped"].startswith("limit: ")


def spend_review(connection: sqlite3.Connection, design: Design) -> None:
    connection.execute("UPDATE exposure SET reviews = reviews + 1 WHERE plan = ?", (design.plan_key,))


def look(store: Store, design: Design) -> None:
    """Test the plan's stop conditions, if it is time to. Their intervals hold however often that is."""
    if design.plan is None or not design.plan.terms.stop:
        return
    with store.transaction() as connection:
        used = _used(connection, design)
        if used is None or used["stopped"] or used["episodes"] < max(used["next_look"], _LEAST_GAP):
            return
        following = used["episodes"] + max(_LEAST_GAP, int(_GAP_SHARE * used["episodes"]))
        connection.execute("UPDATE exposure SET next_look = ? WHERE plan = ?", (following, design.plan_key))
        query = (
            "SELECT DISTINCT phase FROM episodes JOIN phases ON phase = name "
            "WHERE enrolled AND json_extract(config, '$.plan') = ?"
        )
        phases = [name for (name,) in connection.execute(query, (design.plan_key,))]
    with gathered_warnings(pass_on=False):
        log = ope.read_log(store.path, phase=phases)
    # An episode that will never have an outcome must not hold up the test, as one that is running does.
    waiting = log.by_episode("episode").isin(log.unsettled).to_numpy()
    known = log.by_episode("outcome").notna().to_numpy() & ~waiting
    if known.sum() < 2:
        return
    try:
        reason = design.plan.crossed(replace(log.select(known), unsettled=frozenset()))
    except ope.LogError as cause:  # such as a column that no episode has had yet
        warn(Code.STOP_NOT_TESTED, f"The plan's stop conditions cannot be tested yet. {cause}")
        return
    if reason:
        with store.transaction() as connection:
            _stop(connection, design, reason)


def _used(connection: sqlite3.Connection, design: Design) -> sqlite3.Row:
    return connection.execute("SELECT * FROM exposure WHERE plan = ?", (design.plan_key,)).fetchone()


def _stop(connection: sqlite3.Connection, design: Design, reason: str) -> None:
    connection.execute("UPDATE exposure SET stopped = coalesce(stopped, ?) WHERE plan = ?", (reason, design.plan_key))
