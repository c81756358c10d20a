"""`confirm`, and its result."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

import ope
from ope.analysis.results import Result
from ope.errors import InputError, LogError, listed
from ope.inference.clusters import Clusters
from ope.inference.sequential import anytime_level
from ope.log.order import finished_in_order
from ope.policy import Policy
from ope.prices import check_cost
from policies.confirming.contrast import Contrast
from policies.confirming.logged import group_column, randomized_contrast, split_contrast
from policies.confirming.paired import checked, clusters_of, paired_contrast
from policies.routers.freshness import Marks
from policies.routers.router import Router
from policies.rules.rule import rule

Rollout = Callable[[Policy], pd.DataFrame | Iterable[pd.DataFrame]]

PLANNED = 2280
_ANYTIME = (
    "Intervals hold at every look together, so you may stop whenever you like. An estimate that stopped the trial "
    "leans towards its verdict; the interval allows for that."
)


@dataclass(frozen=True, eq=False, repr=False)
class Confirmation(Result):
    """One row per rival. `net_gain` is the gain less the cost of the extra reviews; `predicted` is off-policy."""

    _plotted = ("against", "net_gain", "Net gain over each rival")
    _headline = (
        "against",
        "gain",
        "low",
        "high",
        "extra_reviews",
        "net_gain",
        "net_low",
        "net_high",
        "verdict",
        "stop",
    )
    _details = ("predicted", "predicted_low", "predicted_high")

    @property
    def verdict(self) -> str:
        """confirmed if the policy beats every rival, refuted if any rival beats it, and undecided otherwise."""
        verdicts = set(self.table["verdict"]) - {"same"}
        return "refuted" if "refuted" in verdicts else "confirmed" if verdicts == {"confirmed"} else "undecided"

    @property
    def stop(self) -> str | None:
        """success, futility or harm; None if more episodes could still settle it."""
        reasons = set(self.table.loc[self.table["verdict"] != "same", "stop"])
        return next(
            (why for why in ("harm", "futility") if why in reasons), "success" if reasons == {"success"} else None
        )


def confirm(
    policy: Policy,
    episodes: Rollout | ope.Log,
    *,
    cost: float | Sequence[float] = 0.0,
    against: Mapping[str, Policy] | None = None,
    outcome: str | None = None,
    guards: Iterable[str] = (),
    least_gain: float = 0.0,
    planned: int = PLANNED,
    explored: ope.Log | None = None,
    order: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
) -> Confirmation:
    """Compare a frozen policy with its rivals on fresh episodes, net of `cost`. docs/confirming.md has the method.

    `episodes` is a confirmation log, or a function that runs a policy and gives a row per episode, with `outcome`,
    `reviews`, and optionally `task` and `cost_review`. Rows are paired by position. If it gives one frame, that is a
    test of fixed size. If it yields batches, they are drawn until there is a reason to stop.

    The rivals are "never" and, for rollouts, "always". `guards` are outcomes that must not fall below the first
    rival's. A net gain that is surely under `least_gain` is futile. Intervals are tightest at `planned` episodes,
    which must not change between looks. `explored` is the log on which the policy was chosen: it gives the
    prediction, and its episodes are refused.
    """
    if not (planned >= 1 and 0 <= least_gain < math.inf):
        raise InputError(f"planned is {planned} and least_gain is {least_gain}. Use 1 or more, and 0 or more.")
    is_log, guards = isinstance(episodes, ope.Log), [guards] if isinstance(guards, str) else list(guards)
    rivals = against or {name: rule(name) for name in ("never", "always")[: 1 if is_log else 2]}
    outcome = outcome or (policy.outcome if isinstance(policy, Router) else "outcome")
    predictions = {name: _prediction(policy, rival, outcome, explored) for name, rival in rivals.items()}

    def result(contrasts: Mapping[str, Contrast], anytime: bool, note: str) -> Confirmation:
        rows = []
        for name, contrast in contrasts.items():
            row = contrast.row(anytime_level(contrast.episodes, planned) if anytime else 0.95, least_gain)
            same = {"verdict": "same", "stop": ""} if str(rivals[name]) == str(policy) else {}
            rows.append({"against": name, **row, **same, **predictions[name]})
        return Confirmation(pd.DataFrame(rows), (note, _ANYTIME) if anytime else (note,))

    if not isinstance(episodes, ope.Log):
        return _from_rollouts(policy, rivals, episodes, result, cost, outcome, guards, cluster)
    names = [episodes.outcome_name(name) for name in (outcome if outcome != "outcome" else None, *guards)]
    _refuse_reuse(episodes, policy, names[0], explored)
    log = replace(episodes.select(finished_in_order(episodes, names[0], order)), unsettled=frozenset())
    if log.n_episodes < 2:
        raise LogError(
            f"{log.source}: one of the first two episodes to start has no {names[0]} yet. "
            "Wait for it or, if it crashed, give it a declared outcome."
        )
    clusters, groups, contrasts = Clusters.of(log, cluster), group_column(log), {}
    for k, (name, rival) in enumerate(rivals.items()):
        wanted = names if k == 0 else names[:1]
        if groups:
            contrasts[name] = split_contrast(log, groups, policy, rival, cost, wanted, clusters)
        else:
            contrasts[name] = randomized_contrast(log, policy, rival, cost, wanted, cluster, shadow)
    design = "each given one policy at random, as is assumed" if groups else "randomized, and scored by dr"
    waiting = episodes.n_episodes - log.n_episodes
    later = f" {waiting:,} more are left out: the first that is still running, and those that started after it."
    return result(
        contrasts, True, f"{log.n_episodes:,} episodes, {design}.{later * bool(waiting)} {clusters.announce()}"
    )


def _from_rollouts(
    policy: Policy,
    rivals: Mapping[str, Policy],
    rollout: Rollout,
    result: Callable[[Mapping[str, Contrast], bool, str], Confirmation],
    cost: float | Sequence[float],
    outcome: str,
    guards: list[str],
    cluster: str | None,
) -> Confirmation:
    if not isinstance(cost, (int, float)):
        raise InputError("With rollouts, cost is one number. Give each arm's price in their cost_review column.")
    check_cost(cost)
    first = rollout(policy)
    anytime = not isinstance(first, pd.DataFrame)
    streams = {name: rollout(rival) for name, rival in rivals.items() if str(rival) != str(policy)}
    batches = {name: iter(each if anytime else [each]) for name, each in streams.items()}
    ours, found = pd.DataFrame(), None
    theirs = dict.fromkeys(batches, ours)
    for batch in first if anytime else [first]:
        ours = pd.concat([ours, checked(batch)])
        theirs = {name: pd.concat([seen, checked(next(batches[name], None), batch)]) for name, seen in theirs.items()}
        by, clusters = clusters_of(ours, cluster)
        contrasts = {
            name: paired_contrast(ours, theirs.get(name, ours), clusters, cost, outcome, guards * (k == 0), anytime)
            for k, name in enumerate(rivals)
        }
        priced = any(
            (each.get("cost_review", each["reviews"]) != each["reviews"]).any() for each in (ours, *theirs.values())
        )
        note = (
            f"{len(ours):,} fresh episodes per policy, paired, at a cost of {cost:g} per "
            f"{'unit of cost_review' if priced else 'review'}. 95% intervals are clustered by {by} "
            f"({clusters.max() + 1:,} clusters)."
        )
        if (found := result(contrasts, anytime, note)).stop or not batches:
            break
    if found is None:
        raise InputError("The rollout gave no episodes. Return a frame, or yield batches of them.")
    return found


def _refuse_reuse(log: ope.Log, policy: Policy, outcome: str, explored: ope.Log | None) -> None:
    seen = [policy._seen] if isinstance(policy, Router) else []
    if explored is not None:
        seen.append(Marks.of(explored, outcome, getattr(policy, "features", ())))
    for marks in seen:
        if reused := marks.reused_in(log):
            raise LogError(
                f"{log.source}: {len(reused):,} of its episodes ({listed(reused, 3)}) were in the log on which the "
                "policy was trained or chosen, so they cannot confirm it. Run fresh episodes, and log them apart."
            )


def _prediction(policy: Policy, rival: Policy, outcome: str, explored: ope.Log | None) -> dict[str, Any]:
    """A router's own held-out gain if it is for this rival, since its training log would flatter it."""
    held = policy.held_out if isinstance(policy, Router) and policy.outcome == outcome else None
    figures: Sequence[float | None] = (None, None, None)
    if held is not None and held.baseline == str(rival):
        figures = held.gain, held.low, held.high
    elif explored is not None:
        asked = None if outcome == "outcome" else outcome
        row = ope.evaluate(explored, {"the prediction": policy}, baseline=rival, outcomes=asked).to_frame().iloc[0]
        figures = row["gain"], row["low"], row["high"]
    return {name: math.nan if each is None else each for name, each in zip(Confirmation._details, figures, strict=True)}
