"""The best of all routers in a small world, by dynamic programming."""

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
from sim.errors import WorldError
from sim.grounding.grounded import Grounded, ground
from sim.loading.specs import WorldLike, load_world
from sim.running.exact import graph_of

_TIE, _ROUNDING = 1e-12, 1e-9


def best_router(
    world: WorldLike, cost: float = 0.0, *, outcome: str | None = None, lower_is_better: Iterable[str] = ()
) -> Policy:
    """The rule with the greatest outcome less `cost` per unit of `cost_review`, even among those with a memory.

    The world must be small enough to solve exactly, and its features must show all of its state that lasts.
    """
    check_cost(cost)
    grounded = ground(world := load_world(world))
    if not world.exact:
        raise WorldError(
            f"World {world.id} is not solved exactly, so its best router is unknown. Use the tabular world, with "
            "a short delay, or set exact=true and risk_levels in a small world of your own."
        )
    target, graph, features = grounded.find_outcome(outcome, lower_is_better), graph_of(grounded), grounded.features
    prices, places = cost * grounded.tables.treatments["cost"], [features.position[name] for name in features.logged]
    arrivals = [sparse.csr_array(graph.first[None]), *(layer.moves for layer in graph.layers)]
    later, seen, chosen = np.zeros(0), [], []
    for layer, arrival in reversed(list(zip(graph.layers, arrivals, strict=False))):
        codes, eligible = layer.states.records["features"], layer.states.records["eligible"]
        looks = np.column_stack([codes[:, places], eligible])
        _, example, look = np.unique(looks, axis=0, return_index=True, return_inverse=True)
        values = target.sign * layer.endings[target.name] + (layer.moves @ later).reshape(len(codes), -1) - prices
        belief = _belief(grounded, arrival, look)
        expected = np.column_stack([np.bincount(look, belief * column) for column in values.T])
        arm = np.argmax(expected >= expected.max(axis=1, keepdims=True) - _TIE, axis=1) * eligible[example]
        later = values[np.arange(len(codes)), arm[look]]
        seen.append(codes[example[eligible[example]]])
        chosen.append(arm[eligible[example]])
    where = fitted_to(features.frame(np.concatenate(seen), features.logged), np.concatenate(chosen))
    return Rule.of((where(arm), arm) for arm in range(1, len(prices)))


def _belief(grounded: Grounded, arrival: Any, look: Ints) -> Floats:
    """Each state's chance, given how it looks. If that depended on the way there, a router could gain by memory."""
    reached = arrival.sum(axis=0)
    belief, paths = reached / np.bincount(look, reached)[look], arrival.tocoo()
    alike = pd.Series(paths.data).groupby([paths.row, look[paths.col]]).transform("sum")
    if np.abs(paths.data / alike - belief[paths.col]).max() > _ROUNDING:
        raise WorldError(
            f"World {grounded.world.id} has state that its features do not show, so dynamic programming cannot give "
            "its best router. Use the tabular world, or log that state in `observed`."
        )
    return belief
