"""The optimal router of a small world, found by backward induction."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ope.arrays import Floats, Ints
from ope.policy import Policy
from ope.prices import check_cost
from policies.rules.branching import fitted_to
from policies.rules.rule import Rule
from sim.definition.world import World
from sim.errors import WorldError
from sim.grounding.grounded import ground
from sim.loading.specs import WorldLike, load_world
from sim.running.exact import graph_of

_TIE, _ROUNDING = 1e-12, 1e-9


def best_router(
    world: WorldLike, cost: float = 0.0, *, outcome: str | None = None, lower_is_better: Iterable[str] = ()
) -> Policy:
    """Return the router with the best expected outcome, net of the price of its reviews.

    No router does better, not even one that remembers the whole episode.

    Args:
        world: A world with `exact` set, in any form that `load_world` takes.
        cost: The price of one unit of `cost_review`, in units of the outcome.
        outcome: The outcome to optimize. The default is the primary one.
        lower_is_better: The outcomes to minimize. Any other is maximized.

    Returns:
        A rule, whose text `str()` gives.

    Raises:
        WorldError: The world is too large to solve exactly, or has lasting state that its features do not show.

    Examples:
        >>> import sim
        >>> best = sim.best_router("tabular", cost=0.02)
        >>> table = sim.truth("tabular", {"best": best}, episodes=1000).to_frame()
        >>> bool(table.loc[0, "gain"] > 0.02 * table.loc[0, "reviews"])
        True
    """
    check_cost(cost)
    grounded = ground(world := load_world(world))
    if not world.exact:
        raise WorldError(
            f"World {world.id} is not solved exactly, so its best router is unknown. Use the tabular world, with "
            "a short delay, or set exact=true and risk_levels in a small world of your own."
        )
    target, graph, features = grounded.find_outcome(outcome, lower_is_better), graph_of(grounded), grounded.features
    prices = cost * grounded.tables.treatments["cost"]
    logged = [features.position[name] for name in features.logged]
    arrivals = [sparse.csr_array(graph.initial[None]), *(layer.transitions for layer in graph.layers)]
    next_values, observations, choices = np.zeros(0), [], []
    for layer, arrival in reversed(list(zip(graph.layers, arrivals, strict=False))):
        # A router cannot tell apart states that have the same features, so it chooses one arm for each such group.
        codes, eligible = layer.states.records["features"], layer.states.records["eligible"]
        visible = np.column_stack([codes[:, logged], eligible])
        _, example, group = np.unique(visible, axis=0, return_index=True, return_inverse=True)
        future = (layer.transitions @ next_values).reshape(len(codes), -1)
        values = target.sign * layer.endings[target.name] + future - prices
        belief = _belief(world, arrival, group)
        expected = np.column_stack([np.bincount(group, belief * column) for column in values.T])
        arm = np.argmax(expected >= expected.max(axis=1, keepdims=True) - _TIE, axis=1) * eligible[example]
        next_values = values[np.arange(len(codes)), arm[group]]
        observations.append(codes[example[eligible[example]]])
        choices.append(arm[eligible[example]])
    condition_for = fitted_to(features.frame(np.concatenate(observations), features.logged), np.concatenate(choices))
    return Rule.of((condition_for(arm), arm) for arm in range(1, len(prices)))


def _belief(world: World, arrival: Any, group: Ints) -> Floats:
    """Return the probability of each state of a layer, given its group, shape [states].

    `arrival` is the transition matrix into the layer. If the probabilities depend on the previous state and arm, then
    a router with memory could do better, and this raises a `WorldError`.
    """
    reached, paths = arrival.sum(axis=0), arrival.tocoo()
    belief = reached / np.bincount(group, reached)[group]
    group_total = pd.Series(paths.data).groupby([paths.row, group[paths.col]]).transform("sum")
    if np.abs(paths.data / group_total - belief[paths.col]).max() > _ROUNDING:
        raise WorldError(
            f"World {world.id} has state that its features do not show, so dynamic programming cannot give "
            "its best router. Use the tabular world, or log that state in `observed`."
        )
    return belief
