"""The true effect of one review: at every decision of a trial, twins take each arm and play on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.analysis.effects.terms import groups_of
from ope.analysis.results import Result
from ope.arrays import Floats, Ints
from ope.policy import Logged, Never
from sim.definition.ranges import check_value
from sim.errors import WorldError
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import Batch, Routing, routing, stream_key
from sim.running.chunks import chunks, workers_for
from sim.running.exact import graph_of
from sim.running.truth import SIMULATED, TIE, USUAL_EPISODES, error_of_mean, runs_per_task

MAX_EPISODES = 2_000_000
_USUAL_TURNS = 40
_QUESTIONS = {
    "local": "one review, when the rest of the episode goes on being randomized",
    "once": "one review, when there is never another",
    "proximal": "one review on that step's own result",
}


@dataclass(frozen=True, eq=False, repr=False)
class TrueEffects(Result):
    """One row per group and arm, as `ope.effects` gives. `se` is the Monte Carlo error, and `n` the points met."""

    _plotted = ("group", "effect", "True effect of one review")
    _headline = ("group", "effect", "se", "rescue", "harm", "n")
    _split_by = "arm"


def true_effects(
    world: WorldLike,
    by: str | None = None,
    *,
    estimand: str = "local",
    outcome: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    propensity: float | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    lower_is_better: Iterable[str] = (),
) -> TrueEffects:
    """What `ope.effects` estimates from a trial in this world, with the true rescue and harm of one review."""
    check_value("estimand", estimand, tuple(_QUESTIONS))
    grounded = ground(world := load_world(world))
    target = grounded.find_outcome(outcome, lower_is_better)
    outcome, features = target.name, grounded.features
    sign = 1 if estimand == "proximal" else target.sign
    by = None if by is None else features.find(by, features.logged)
    coin, stream = routing(grounded, Logged(), propensity), stream_key(seed, "effects")
    then = None if estimand == "proximal" else coin if estimand == "local" else routing(grounded, Never())
    # The work grows with the square of an episode's length.
    usual = int(USUAL_EPISODES * min(1.0, _USUAL_TURNS / world.max_turns) ** 2)
    count = runs_per_task(world, episodes, MAX_EPISODES, usual) * world.n_tasks

    def run(numbers: Ints) -> tuple[Ints, Ints, Floats]:
        return _changes(Batch(grounded, grounded.start(stream, numbers)), numbers, coin, then, outcome, by)

    parts = workers_for(coin, jobs, scheduler).map(run, chunks(grounded, count, 2 * MAX_EPISODES))
    episode, codes, changes = map(np.concatenate, zip(*parts, strict=True))
    if not len(episode):
        raise WorldError(
            f"No point in {world.id} is randomized. Check `eligible`, and keep the propensity within 0 to 1."
        )
    group, names = (codes, ["all"]) if by is None else groups_of(_column(grounded, by, codes))
    exact = _exact(grounded, coin, then, outcome, by) if world.exact and then is not None else {}

    rows = []
    for arm, by_point in enumerate(changes.T, start=1):
        for k, name in enumerate(names):
            change, owner = by_point[group == k], episode[group == k]
            residuals = np.bincount(owner, change - change.mean(), count) * count / len(change)
            row = {"group": name, "arm": arm, "effect": change.mean(), "se": error_of_mean(residuals, world.n_tasks)}
            row |= {"effect": exact[name][arm], "se": 0.0} if name in exact else {}
            row |= {"rescue": (sign * change > TIE).mean(), "harm": (sign * change < -TIE).mean()}
            rows.append(row | {"n": len(change)})
    note = (
        f"The true effect of {_QUESTIONS[estimand]}, over the randomized points of {count:,} episodes. Rescue and harm "
        f"are the shares of those points at which the reviewed twin fares better, and worse. {SIMULATED}"
    )
    return TrueEffects(pd.DataFrame(rows), (note,) if then is None else (note, target.direction_note))


def _column(grounded: Grounded, by: str, codes: Ints) -> pd.Series:
    """As a log has it, so that groups have the same names and order."""
    column = pd.Series(grounded.features.values(by, codes))
    return column.cat.set_categories(sorted(column.cat.categories)) if by in grounded.features.labels else column


def _changes(
    batch: Batch, numbers: Ints, coin: Routing, then: Routing | None, outcome: str, by: str | None
) -> tuple[Ints, Ints, Floats]:
    """For each randomized point: its episode, the code of its group, and what each treatment changes."""
    grounded, found = batch.grounded, []
    batch.advance(batch.running)
    while len(among := batch.running):
        chances = batch.chances(coin, among)
        points = among[batch.records["eligible"][among] & (chances > 0).all(axis=1)]
        results = np.column_stack([_result(batch.copied(points), k, then, outcome) for k in range(chances.shape[1])])
        codes = batch.records["features"][points, grounded.features.position[by]] if by else np.zeros_like(points)
        found.append((numbers[points], codes, results[:, 1:] - results[:, :1]))
        batch.decide(among, chances)
    episode, codes, changes = map(np.concatenate, zip(*found, strict=True))
    return episode, codes, changes


def _result(twins: Batch, arm: int, then: Routing | None, outcome: str) -> Floats:
    twins.take(twins.running, np.full(len(twins.records), arm), turns=1)
    if then is None:
        return 1.0 - twins.records["harmed"]
    twins.finish(then)
    return twins.grounded.outcomes(twins.grounded.results(twins.records))[outcome]


def _exact(grounded: Grounded, coin: Routing, then: Routing, outcome: str, by: str | None) -> dict[object, Floats]:
    """For each value of the feature, each arm's effect."""
    graph = graph_of(grounded)
    chances = graph.chances(grounded, coin)
    values = np.concatenate(graph.action_values(graph.chances(grounded, then), outcome))
    weight = np.concatenate(graph.visits(chances)) * (np.concatenate(chances) > 0).all(axis=1)
    codes = np.concatenate([layer.states.records["features"] for layer in graph.layers])
    groups = np.asarray(grounded.features.frame(codes, [by])[by]) if by else np.full(len(codes), "all")
    return {
        name: np.average(values[rows] - values[rows, :1], axis=0, weights=weight[rows])
        for name in set(groups[weight > 0].tolist())
        for rows in [groups == name]
    }
