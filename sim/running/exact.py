"""The exact solution of a small world, as a finite Markov decision process.

Scripted episodes (see `sim.kernel.draws`) enumerate every path from one decision to the next, with its probability.
Paths that reach equivalent states are merged. The result is a graph with one layer of states for each step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ope.arrays import Floats, Ints, offsets_of, position_of_rows
from policies.rules.rule import parse_rule
from sim.definition.world import compute_once
from sim.errors import WorldError
from sim.grounding.features import find_feature
from sim.grounding.grounded import Grounded
from sim.kernel import layout
from sim.kernel.layout import Episodes
from sim.running.batch import Batch, Routing

MAX_STATES = 200_000  # in all the layers
MAX_PATHS = 500_000  # out of one layer
_MAX_CHOICES = 62  # on one path, since a script is the bits of one integer
# The fields of an episode that serve only its log or its script, and never affect what happens next.
_BOOKKEEPING = (
    "key first_key script path_probability missing_draw cost n_choices reviews arm verdict n_ran minefield barrier "
    "ran timed_out failed harmed"
)


class Layer(NamedTuple):
    """The decisions that can occur at one step of an episode.

    Attributes:
        states: One episode, paused at its decision, for each distinct state.
        transitions: The probability of each state of the next layer, shape [states * arms, next states].
        endings: For each outcome, the sum of probability times outcome over the paths that end before another
            decision, shape [states, arms].
    """

    states: Episodes
    transitions: sparse.csr_array
    endings: dict[str, Floats]


class Graph:
    """Every decision that can occur in a world.

    The methods take a policy as a list of arrays of shape [states, arms], one for each layer.

    Attributes:
        initial: The probability of each state of the first layer.
        layers: One layer for each step.
    """

    def __init__(self, grounded: Grounded) -> None:
        tasks = grounded.tables.tasks
        _, distinct, counts = np.unique(tasks.view(f"V{tasks.itemsize}"), return_index=True, return_counts=True)
        batch, start = _expand(Batch(grounded, grounded.start(0, distinct)), arms=1)
        self.initial: Floats = counts / counts.sum() @ start.transitions
        self.layers: list[Layer] = []
        while len(batch.records):
            batch, layer = _expand(batch, grounded.world.n_arms)
            self.layers.append(layer)
            if sum(len(each.states.records) for each in self.layers) > MAX_STATES:
                raise _too_large(grounded)

    def probabilities(self, grounded: Grounded, router: Routing) -> list[Floats]:
        """Return a router's probabilities in each layer, shape [states, arms]. An ineligible state gets control."""
        policy = []
        for layer in self.layers:
            eligible = np.flatnonzero(layer.states.records["eligible"])
            policy.append(np.tile(np.eye(grounded.world.n_arms)[0], (len(layer.states.records), 1)))
            if len(eligible):
                policy[-1][eligible] = Batch(grounded, layer.states).probabilities(router, eligible)
        return policy

    def visits(self, policy: Sequence[Floats]) -> list[Floats]:
        """Return the probability of reaching each state of each layer, shape [states]."""
        visits = [self.initial]
        for layer, probabilities in zip(self.layers[:-1], policy, strict=False):
            visits.append((visits[-1][:, None] * probabilities).ravel() @ layer.transitions)
        return visits

    def action_values(self, policy: Sequence[Floats], outcome: str) -> list[Floats]:
        """Return the policy's Q function in each layer, shape [states, arms]."""
        values, next_values = [], np.zeros(0)
        for layer, probabilities in zip(reversed(self.layers), reversed(policy), strict=True):
            values.append(layer.endings[outcome] + (layer.transitions @ next_values).reshape(probabilities.shape))
            next_values = (values[-1] * probabilities).sum(axis=1)
        return values[::-1]

    def value(self, policy: Sequence[Floats], outcome: str) -> float:
        """Return the policy's expected outcome."""
        return float(self.initial @ (self.action_values(policy, outcome)[0] * policy[0]).sum(axis=1))

    def draws(self, policy: Sequence[Floats]) -> Floats:
        """Return the expected number of times that each arm is drawn in an episode, shape [arms]."""
        return np.sum([visits @ each for visits, each in zip(self.visits(policy), policy, strict=True)], axis=0)


def graph_of(grounded: Grounded) -> Graph:
    """Return a world's graph, which is built the first time that it is asked for."""
    world = grounded.world
    if grounded.tables.treatments["blind_spots"].any():
        raise WorldError(
            f"World {world.id} has a reviewer with blind spots, so it has no exact solution. Sample its truth with "
            "exact=false, or set reviewer.blind_spots=0."
        )
    if not world.risk_levels:
        raise WorldError(f"World {world.id} has a continuous risk score, so it has no exact solution. Set risk_levels.")
    return compute_once(world, "_graph", lambda: Graph(grounded))


def _expand(batch: Batch, arms: int) -> tuple[Batch, Layer]:
    """Play every state under every arm, up to its next decision.

    `arms` is 1 for episodes that have only just started, and so have no decision to make yet.

    Returns:
        The distinct states that were reached, and the layer of the states in `batch`.
    """
    grounded, count = batch.grounded, len(batch.records) * arms
    source, reached = _enumerate_paths(batch, arms)
    weight, done = reached.records["path_probability"].copy(), reached.records["done"]
    endings = {
        name: np.bincount(source[done], weight[done] * values, count).astype(float).reshape(-1, arms)
        for name, values in grounded.outcomes(reached.records[done]).items()
    }
    reached = reached.copy(np.flatnonzero(~done))
    _clear_irrelevant(reached)
    states = reached.records.view(np.uint8).reshape(-1, layout.EPISODE.itemsize)
    raw = np.hstack([states, reached.episodes.matching.view(np.uint8)])
    _, distinct, target = np.unique(raw.view(f"V{raw.shape[1]}").ravel(), return_index=True, return_inverse=True)
    transitions = sparse.csr_array((weight[~done], (source[~done], target)), shape=(count, len(distinct)))
    return reached.copy(distinct), Layer(batch.episodes, transitions, endings)


def _enumerate_paths(batch: Batch, arms: int) -> tuple[Ints, Batch]:
    """Return each path's source (state * arms + arm), shape [paths], and a batch of the episodes at their ends.

    The first scripts are 0, and so answer no to every choice. A script's choices after its last yes are still open.
    Each open choice starts a new script that answers yes there, so every path is played exactly once.
    """
    source, paths = np.arange(len(batch.records) * arms), []
    script, settled, count = np.zeros(len(source), np.uint64), np.zeros(len(source), np.int64), 0
    while len(source):
        if (count := count + len(source)) > MAX_PATHS:
            raise _too_large(batch.grounded)
        copies = batch.copy(source // arms)
        records = copies.records
        records["scripted"], records["script"] = True, script
        records["n_choices"], records["path_probability"] = 0, 1.0
        if arms == 1:
            copies.advance(copies.running)
        else:
            copies.assign(copies.running, source % arms)
        if records["n_choices"].max() > _MAX_CHOICES:
            raise _too_large(batch.grounded)
        # Joining the records as raw bytes keeps their padding, which `_expand` compares too.
        paths.append((source, records.view(np.uint8), copies.episodes.matching))
        n_open = records["n_choices"] - settled
        choice = np.repeat(settled, n_open) + position_of_rows(offsets_of(n_open))
        source, settled = np.repeat(source, n_open), choice + 1
        script = np.repeat(script, n_open) | np.uint64(1) << choice.astype(np.uint64)
    source, raw, matching = map(np.concatenate, zip(*paths, strict=True))
    return source, Batch(batch.grounded, Episodes(raw.view(layout.EPISODE), matching))


def _clear_irrelevant(batch: Batch) -> None:
    """Clear whatever affects neither the future nor what a router sees, so that equivalent states become equal."""
    records, features, world = batch.records, batch.grounded.features, batch.grounded.world
    read = {*features.logged, *(find_feature(name, features.position) for name in parse_rule(world.eligible).features)}
    counts = {"repeats"} if world.agent.fatigue else {"objections", "repeats"}
    for name in (*_BOOKKEEPING.split(), *(counts - read)):
        records[name] = 0
    records["features"][:, [place for name, place in features.position.items() if name not in read]] = 0
    records["calls"][np.arange(layout.MAX_BATCH) >= records["n_calls"][:, None]] = 0
    records["minefield_hits"] = records["minefield_hits"] > 0
    if not (world.agent.loop or "repeats" in read or any(tool.kind == "submit" for tool in world.tools)):
        records["last_call"] = layout.NONE


def _too_large(grounded: Grounded) -> WorldError:
    return WorldError(
        f"World {grounded.world.id} is too large to solve exactly (the limits are {MAX_STATES:,} states, and "
        f"{MAX_PATHS:,} paths in a step). Make it smaller, or set exact=false to sample its truth."
    )
