"""The true effect of one review. At each decision of a trial, the episode is copied for each arm and played on."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from ope.analysis.effects.terms import groups_of
from ope.analysis.results import Result
from ope.arrays import Floats, Ints
from ope.policy import Logged, Never
from ope.workers import Workers
from sim.errors import WorldError, check_value
from sim.grounding.features import find_feature
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import Batch, Routing, map_chunks, routing, stream_key
from sim.running.exact import graph_of
from sim.running.truth import DEFAULT_EPISODES, SIMULATED, error_of_mean, rescue_and_harm, runs_per_task

MAX_EPISODES = 2_000_000
_DEFAULT_TURNS = 40
_ESTIMANDS = {
    "local": "one review, when the rest of the episode is randomized as in the trial",
    "once": "one review, when no later review follows",
    "proximal": "one review on that step's own result",
}


@dataclass(frozen=True, eq=False, repr=False)
class TrueEffects(Result):
    """The true effects that `true_effects` returns.

    Attributes:
        table: One row for each `group` and `arm`, as `ope.effects` gives. `effect` is the mean change in the outcome,
            and `se` is its Monte Carlo error. `rescue` and `harm` are the shares of decisions at which the treatment
            makes the outcome better and worse. `n` is the number of decisions that were sampled.
        notes: Sentences that say what was measured, and which direction counts as better.
    """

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
    """Measure the true effect of one review, which `ope.effects` estimates from a trial in this world.

    At each randomized decision of a trial, one copy of the episode takes each arm. The copies then play on with common
    random numbers. In a world with `exact` set, "local" and "once" effects are exact, except in groups that are ranges
    of a number.

    Args:
        world: A world, in any form that `load_world` takes.
        by: A feature by which to group the decisions.
        estimand: "local" if later decisions follow the logging policy, "once" if they are never treated, or
            "proximal" for the effect on the step's own result.
        outcome: The outcome to measure. The default is the primary one.
        episodes: The size of the trial, which is rounded up to the same number of runs of each task, at least two.
            The default is 228,000, or fewer in a world of over 40 turns.
        seed: The random seed.
        propensity: The probability of treatment at each eligible decision, in place of the world's logging policy.
        jobs: The number of threads. The default is one for each core.
        scheduler: The address of a Dask scheduler to run on.
        lower_is_better: The outcomes for which a decrease counts as a rescue. Effects keep the outcome's own sign.

    Returns:
        The effect, rescue and harm of each treatment in each group.

    Examples:
        >>> import sim
        >>> table = sim.true_effects("tabular", by="tool", episodes=1000).to_frame()
        >>> table["group"].tolist()
        ['cut', 'fit', 'weld']
    """
    check_value("estimand", estimand, tuple(_ESTIMANDS))
    grounded = ground(world := load_world(world))
    target = grounded.find_outcome(outcome, lower_is_better)
    by = None if by is None else find_feature(by, grounded.features.logged)
    logger, stream = routing(grounded, Logged(), propensity), stream_key(seed, "effects")
    later = {"local": logger, "once": routing(grounded, Never())}.get(estimand)
    # The work grows with the square of an episode's length.
    default = int(DEFAULT_EPISODES * min(1.0, _DEFAULT_TURNS / world.max_turns) ** 2)
    count = runs_per_task(world, episodes, MAX_EPISODES, default) * world.n_tasks
    play = partial(_sample_effects, grounded, stream, logger, later, target.name, by)
    parts = [part for chunk in map_chunks(play, count, grounded, logger, Workers(jobs, scheduler)) for part in chunk]
    episode, codes, changes = map(np.concatenate, zip(*parts, strict=True))
    if not len(episode):
        raise WorldError(
            f"No decision in {world.id} is randomized. Check `eligible`, and use a propensity above 0 and below 1."
        )
    group, names = (codes, ["all"]) if by is None else groups_of(_log_column(grounded, by, codes))
    exact = _exact_effects(grounded, logger, later, target.name, by) if world.exact and later else {}
    sign = target.sign if later else 1  # a proximal result of 1 is always the good one

    rows = []
    for arm, by_decision in enumerate(changes.T, start=1):
        for k, name in enumerate(names):
            change = by_decision[group == k]
            residuals = np.bincount(episode[group == k], change - change.mean(), count) * count / len(change)
            row = {"group": name, "arm": arm, "effect": change.mean(), "se": error_of_mean(residuals, world.n_tasks)}
            if name in exact:
                row |= {"effect": exact[name][arm], "se": 0.0}
            row |= {column: values.mean() for column, values in rescue_and_harm(sign * change).items()}
            rows.append(row | {"n": len(change)})
    note = (
        f"The true effect of {_ESTIMANDS[estimand]}, over the randomized decisions of {count:,} episodes. Rescue and "
        f"harm are the shares of those decisions at which the review makes the result better and worse. {SIMULATED}"
    )
    return TrueEffects(pd.DataFrame(rows), (note, target.direction_note) if later else (note,))


def _log_column(grounded: Grounded, by: str, codes: Ints) -> pd.Series:
    """Return a feature as a log has it, so that its groups have the same names and order as in `ope.effects`."""
    column = pd.Series(grounded.features.decode(by, codes))
    return column.cat.set_categories(sorted(column.cat.categories)) if by in grounded.features.labels else column


def _sample_effects(
    grounded: Grounded, stream: int, logger: Routing, later: Routing | None, outcome: str, by: str | None, numbers: Ints
) -> list[tuple[Ints, Ints, Floats]]:
    """Play the episodes of a trial that have these numbers, and try every arm at each randomized decision.

    Returns:
        Three arrays for each step. They are each decision's episode number and its code for the feature `by`, both of
        shape [decisions], and the change that each treatment makes to the outcome, shape [decisions, treatments].
    """
    batch, found = Batch(grounded, grounded.start(stream, numbers)), []
    batch.advance(batch.running)
    while len(slots := batch.running):
        probabilities = batch.probabilities(logger, slots)
        randomized = slots[batch.records["eligible"][slots] & (probabilities > 0).all(axis=1)]
        arms = range(grounded.world.n_arms)
        results = np.column_stack([_try_arm(batch.copy(randomized), arm, later, outcome) for arm in arms])
        codes = batch.records["features"][randomized, grounded.features.position[by]] if by else 0 * randomized
        found.append((numbers[randomized], codes, results[:, 1:] - results[:, :1]))
        batch.draw(slots, probabilities)
    return found


def _try_arm(copies: Batch, arm: int, later: Routing | None, outcome: str) -> Floats:
    """Take `arm` and then follow `later`. Return the outcome, or the proximal result if `later` is None."""
    copies.assign(copies.running, np.full(len(copies.records), arm), turns=1)
    if later is None:
        return 1.0 - copies.records["harmed"]
    copies.finish(later)
    return copies.grounded.outcomes(copies.records)[outcome]


def _exact_effects(
    grounded: Grounded, logger: Routing, later: Routing, outcome: str, by: str | None
) -> dict[object, Floats]:
    """Return the exact effect of each arm, shape [arms], for each value of the feature `by`."""
    graph = graph_of(grounded)
    probabilities = graph.probabilities(grounded, logger)
    values = np.concatenate(graph.action_values(graph.probabilities(grounded, later), outcome))
    effects = values - values[:, :1]
    weight = np.concatenate(graph.visits(probabilities)) * (np.concatenate(probabilities) > 0).all(axis=1)
    codes = np.concatenate([layer.states.records["features"] for layer in graph.layers])
    groups = np.asarray(grounded.features.frame(codes, [by])[by]) if by else np.full(len(codes), "all")
    return {
        name: np.average(effects[groups == name], axis=0, weights=weight[groups == name])
        for name in set(groups[weight > 0].tolist())
    }
