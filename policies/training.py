"""From a log to a router, with an honest estimate of what it gains."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

import ope
from ope.analysis.excursions.distal import Distal
from ope.analysis.gains.prices import cost_by_treatment
from ope.analysis.gains.support import describe_rows
from ope.errors import InputError, LogError, shown
from ope.fitting.shadow import wants_shadow
from ope.inference.clusters import Clusters
from policies.freshness import Marks
from policies.holdout import held_out_episodes, split
from policies.router import HeldOut, Router
from policies.rules.conditions import Condition, Constant, joined, negation
from policies.rules.parsing import parse_condition
from policies.rules.rule import Rule
from policies.tree import fit_tree

DEFAULT_HOLDOUT = 0.5
_LEAST_EPISODES = 40


def train(
    log: ope.Log,
    learner: str = "tree",
    *,
    cost: float | Sequence[float] = 0.0,
    depth: int = 2,
    holdout: float = DEFAULT_HOLDOUT,
    seed: int = 0,
    outcome: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
    features: Iterable[str] | None = None,
) -> Router:
    """Learn where a review is worth its `cost`, in outcome units: one number, or one for each treatment arm.

    A share `holdout` of the clusters is kept from training, and the router's reported gain comes from those
    alone. With `holdout=0` it learns from the whole log and reports no gain.
    """
    if learner != "tree":
        raise InputError(f"There is no learner {shown(learner)}. Choose from: tree.")
    return train_tree(log, cost, depth, holdout, seed, outcome, cluster, shadow, features)[0]


def train_tree(
    log: ope.Log,
    cost: float | Sequence[float],
    depth: int = 2,
    holdout: float = DEFAULT_HOLDOUT,
    seed: int = 0,
    outcome: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
    features: Iterable[str] | None = None,
) -> tuple[Router, ope.Log]:
    """The router, and the part of the log that it has not seen."""
    costs = cost_by_treatment(cost, log.n_arms)
    if depth not in (1, 2):
        raise InputError(f"depth is {depth}, but must be 1 or 2.")
    if (log.propensity[log.randomized] == 0).any():
        raise LogError(
            f"{log.source}: some randomized rows give an arm no chance, and a tree may pick any arm on any row. "
            "Train on a log that randomizes among all its arms."
        )
    log.require_one_phase()
    outcome, chosen = log.outcome_name(outcome), log.chosen_features(features)
    clusters = Clusters.of(log, cluster)
    held = held_out_episodes(log, clusters, holdout, seed)
    training, unseen = split(log, held, [outcome], chosen, wants_shadow(shadow))

    local = Distal.of(training, "local", outcome, chosen, wants_shadow(shadow))
    rows = training.randomized & local.observed
    if len(np.unique(training.episode_of_row[rows])) < _LEAST_EPISODES:
        raise LogError(
            f"{log.source}: leaves fewer than {_LEAST_EPISODES} randomized episodes with an outcome to train on. "
            "Log more episodes."
        )
    # Shadow scores assume that an approval changes nothing, so the router must not read what one changes.
    inputs = [name for name in (*chosen, "step") if name not in local.fit.shadow.changed_by_approval]
    learned = fit_tree(
        training.rows.loc[rows, inputs],
        np.column_stack([local.scores(arm)[rows] for arm in range(1, log.n_arms)]) - costs,
        clusters.select(~held).of_episode[training.episode_of_row[rows]],
        depth,
    )
    barred, *mandatory = (_forced(log, arm) for arm in range(log.n_arms))
    chosen_where = {arm: condition for condition, arm in learned.cases}
    rule = Rule.of(
        (joined("or", its_own, joined("and", negation(unless), chosen_where.get(arm, Constant(False)))), arm)
        for arm, its_own in enumerate(mandatory, start=1)
        for unless in [joined("or", barred, *mandatory[arm:])]  # lower arms' forced rows are settled first
    )
    stored_cost = float(costs[0]) if np.ptp(costs) == 0 else tuple(costs.tolist())
    router = Router(
        rule,
        "tree",
        stored_cost,
        outcome,
        log.fingerprint,
        training.n_episodes,
        None,
        Marks.of(log, outcome, rule.features),
    )
    if not held.any():
        return router, unseen

    result = ope.evaluate(
        unseen,
        {"router": rule},
        baseline=Rule.of((condition, arm) for arm, condition in enumerate(mandatory, start=1)),
        cluster=clusters.by,
        shadow=shadow,
        features=chosen,
        outcomes=[outcome],
    )
    row, net = result.to_frame().iloc[0], result.net_gain("router", cost)
    figures = [*row[["gain", "se", "low", "high", "reviews"]], net.value, *net.interval()]
    known = [float(figure) if math.isfinite(figure) else None for figure in figures]
    return replace(router, held_out=HeldOut(row["baseline"], int(row["episodes"]), row["note"], *known)), unseen


def _forced(log: ope.Log, arm: int) -> Condition:
    """Where the log always took this arm. It says nothing of the other there, so the router must follow."""
    rows = log.eligible & ~log.randomized & (log.arm == arm)
    if not rows.any():
        return Constant(False)
    text, exact = describe_rows(log, rows)
    if text is None or not exact:
        raise LogError(
            f"{log.source}: arm {arm} is forced on {rows.sum():,} eligible rows that no single feature singles out, so "
            "a router cannot keep to that. Add a feature that marks them, or make them ineligible."
        )
    return parse_condition(text)
