"""Testing a plan's stop conditions from running totals, so that a test costs the same in a trial of any size.

Episodes are counted in the order in which they started. Those that end first are not typical, so one that is still
running is not skipped. It is given the value that least favours stopping, until it ends. The intervals are valid at
every sample size at once, so neither repeating the test nor the choice of where the count ends raises its error rate.
"""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from ope.diagnostics import Code
from ope.errors import shown, warn
from ope.files.names import find_name
from ope.inference.running import RunningMean
from ope.log.live.snapshot import episode_state
from policies import Plan
from policies.confirming.contrast import allow_for_rare_loss
from stepin.live import store
from stepin.live.store import Connection, Row

_EPISODES_BETWEEN_TESTS = 10
_MAX_NEW = 500  # episodes that one test looks at for the first time
_MAX_RECOUNTED = 200  # and that it looks at again
_EPISODES_BEFORE_WARNING = 50  # By then most of them should have ended.


@dataclass
class _Totals:
    """All that the tests have learned so far.

    Attributes:
        last: The number of the last episode that has been counted.
        running: How many of the counted episodes were still running.
        means: By "outcome NAME" and "cost NAME", for each name in a condition. A plan does not say which it is.
        columns: The log's name for each of those that some episode has recorded.
        warn_from: The size of the trial from which a condition that cannot be tested is next reported.
    """

    last: int = 0
    running: int = 0
    means: dict[str, RunningMean] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    warn_from: int = 0


def check_stop_conditions(connection: Connection, plan: Plan, used: Row) -> None:
    """Test the plan's stop conditions if a test is due, and stop the trial if one is met. `used` is its exposure."""
    if not plan.terms.stop or used["stopped"] or used["episodes"] < max(used["next_look"], _EPISODES_BETWEEN_TESTS):
        return
    stored = store.stop_totals(connection, plan.digest)
    stored["means"] = {key: RunningMean(**each) for key, each in stored.get("means", {}).items()}
    totals = _Totals(**stored)
    changed = store.episodes_to_recount(connection, plan.digest, _MAX_RECOUNTED)
    for row in changed:
        _count(connection, plan, totals, row, json.loads(row["counted"]))
    new = _next_to_count(connection, plan, totals.last)
    for row in new:
        _count(connection, plan, totals, row, None)
        totals.last = row["number"]

    # If there is more to count, as after many outcomes have arrived at once, the next episode goes on with it.
    is_behind = len(new) > _MAX_NEW / 2 or (len(changed) == _MAX_RECOUNTED and changed[-1]["outcomes"])
    store.set_next_look(connection, plan.digest, used["episodes"] + (0 if is_behind else _EPISODES_BETWEEN_TESTS))
    if reason := _condition_met(plan, totals):
        store.stop(connection, plan.digest, reason)
    elif not is_behind:
        _warn_if_untested(plan, totals, used["episodes"])
    store.save_stop_totals(connection, plan.digest, asdict(totals))


def _next_to_count(connection: Connection, plan: Plan, last: int) -> list[Row]:
    """Return the episodes after the `last` one that can be counted now."""
    following = store.episodes_after(connection, plan.digest, last, _MAX_NEW)
    if len(ended := _mostly_ended(following)) > _MAX_NEW / 2 or len(following) < _MAX_NEW:
        return ended
    # So many are running that they may all be stragglers. They are, if those halfway to the newest have ended.
    newest = store.latest_episode(connection)
    assert newest is not None
    later = store.episodes_after(connection, plan.digest, (last + newest["number"]) // 2, _EPISODES_BEFORE_WARNING)
    return following if len(_mostly_ended(later)) > len(later) / 2 else ended


def _mostly_ended(episodes: list[Row]) -> list[Row]:
    """Return the first episodes, up to where those that have ended most outnumber those that are still running.

    So a straggler is passed, but the newest episodes, which are nearly all running, do not dilute the test.
    """
    lead = [0, *accumulate(-1 if episode_state(each) == "running" else 1 for each in episodes)]
    return episodes[: lead.index(max(lead))]


def _count(connection: Connection, plan: Plan, totals: _Totals, row: Row, earlier: dict[str, Any] | None) -> None:
    """Add an episode to the totals, in place of what it added `earlier`."""
    is_running = episode_state(row) == "running"
    counted: dict[str, Any] = {"running": is_running, "values": {}}
    if not is_running:
        config = store.phase_config(connection, row["phase"])
        outcomes, costs = _outcomes(row, config), _costs(store.drawn_arms(connection, row["number"]), config)
        counted["cluster"] = _cluster(connection, plan, row)
        for name in plan.terms.stop:
            for kind, results in (("outcome", outcomes), ("cost", costs)):
                if column := find_name(name, results) or find_name(f"{kind}_{name}", results):
                    totals.columns[f"{kind} {name}"] = column
                if (
                    column or kind == "cost"
                ):  # An episode with no review has no costs, which is not the same as unknown.
                    counted["values"][f"{kind} {name}"] = results[column] if column else 0.0
    for sign, each in ((-1, earlier), (1, counted)):
        if each:
            totals.running += sign * each["running"]
            for key, value in each["values"].items():
                cluster = store.add_to_cluster(connection, plan.digest, key, each["cluster"], sign, sign * value)
                totals.means.setdefault(key, RunningMean()).add(value, sign, *cluster)
    store.save_counted(connection, plan.digest, row["number"], counted, again=is_running)


def _outcomes(row: Row, config: dict[str, Any]) -> dict[str, float]:
    return config["crash_outcome"] if episode_state(row) == "crashed" else json.loads(row["outcomes"] or "{}")


def _costs(decisions: list[Row], config: dict[str, Any]) -> dict[str, float]:
    """Return an episode's total of each of the log's cost columns."""
    costs: dict[str, float] = defaultdict(float)
    for arm, eligible, review in decisions:
        if eligible and "prices" in config:
            costs["cost_price"] += config["prices"][arm]
        for name, amount in json.loads(review)["costs"].items() if review else ():
            costs[f"cost_{name}"] += amount
    return costs


def _cluster(connection: Connection, plan: Plan, row: Row) -> str:
    """Return the episode's value of the column by which the plan clusters. If it has none, it is its own cluster."""
    by = plan.terms.cluster or "task"
    columns = {"task": row["task"], "phase": row["phase"]}
    if by not in ("episode", *columns) and (first := store.decision_at(connection, row["number"], 0)):
        columns |= json.loads(first["features"])
    value = columns.get(find_name(by, columns) or "")
    return f"episode {row['number']}" if value is None else f"value {value}"


def _key(totals: _Totals, name: str) -> str | None:
    """Return the key of the result that a condition names, or None if no episode has recorded it."""
    return next((key for key in (f"outcome {name}", f"cost {name}") if key in totals.columns), None)


def _condition_met(plan: Plan, totals: _Totals) -> str | None:
    """Describe the first stop condition that is met whatever the running episodes' results, or return None."""
    for name, stop in plan.terms.stop.items():
        if (key := _key(totals, name)) is None or (mean := totals.means[key]).count < 2:
            continue
        for side, limit in stop:
            if limit is None:
                continue
            # Results that have all been from 0 to 1 are taken to have that range. Others have the range seen so far.
            ends = (mean.lowest, mean.highest, limit, *((0, 1) if 0 <= mean.lowest <= mean.highest <= 1 else ()))
            estimate = mean.estimate(totals.running, max(ends) if side == "below" else min(ends))
            episodes = mean.count + totals.running
            estimate = allow_for_rare_loss(estimate, np.array([mean.lowest, mean.highest]), episodes)
            if reason := plan.limit_crossed(totals.columns[key], estimate, episodes, side, limit):
                return reason
    return None


def _warn_if_untested(plan: Plan, totals: _Totals, episodes: int) -> None:
    """Warn of a condition that has the results of few episodes or none. It is repeated when the trial has doubled."""
    for name in plan.terms.stop if episodes >= totals.warn_from else ():
        known = totals.means[key].count if (key := _key(totals, name)) else 0
        if (not known and totals.last) or (episodes >= _EPISODES_BEFORE_WARNING and known < episodes / 2):
            totals.warn_from = 2 * episodes
            warn(
                Code.STOP_NOT_TESTED,
                f"The stop condition on {shown(name)} can so far count only {known:,} of {episodes:,} episodes, so "
                "it may not stop the trial in time. Check its name, and that episodes finish and record it.",
            )
