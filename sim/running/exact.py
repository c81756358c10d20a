"""A small world solved exactly: every path through the kernel is listed, and like states are merged."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from ope.arrays import Floats, Ints, offsets_of, position_of_rows
from policies.rules.rule import parse_rule
from sim.errors import WorldError
from sim.grounding.grounded import Grounded
from sim.kernel import layout
from sim.kernel.layout import Episodes
from sim.running.batch import Batch, Routing

MAX_STATES, MAX_PATHS = 200_000, 500_000  # in all, and from the states of one step
_MOST_CHOICES = 62  # the bits of a script
# What an episode remembers for its log alone.
_BYGONES = "key script weight luck spent cursor reviews arm verdict n_ran hit barred runs timed_out failed harmed"


@dataclass(frozen=True)
class Layer:
    """The states in which decision number `step` can be met."""

    states: Episodes
    moves: sparse.csr_array  # [state * arms + arm, state of the next layer]
    endings: dict[str, Floats]  # [state, arm]: each outcome, over the paths that end before another decision


@dataclass(frozen=True)
class Graph:
    first: Floats  # the chance of each state of the first layer
    layers: list[Layer]

    def chances(self, grounded: Grounded, router: Routing) -> list[Floats]:
        """By layer, [state, arm]."""
        tables = []
        for layer in self.layers:
            eligible = np.flatnonzero(layer.states.records["eligible"])
            tables.append(np.tile(np.eye(grounded.world.n_arms)[0], (len(layer.states.records), 1)))
            if len(eligible):
                tables[-1][eligible] = Batch(grounded, layer.states).chances(router, eligible)
        return tables

    def visits(self, chances: Sequence[Floats]) -> list[Floats]:
        """By layer, the chance of meeting each state."""
        visits = [self.first]
        for layer, its_chances in zip(self.layers[:-1], chances, strict=False):
            visits.append((visits[-1][:, None] * its_chances).ravel() @ layer.moves)
        return visits

    def action_values(self, chances: Sequence[Floats], outcome: str) -> list[Floats]:
        """By layer, the expected outcome of [state, arm] when later arms are drawn by `chances`."""
        values, later = [], np.zeros(0)
        for layer, its_chances in zip(reversed(self.layers), reversed(chances), strict=True):
            values.append(layer.endings[outcome] + (layer.moves @ later).reshape(its_chances.shape))
            later = (values[-1] * its_chances).sum(axis=1)
        return values[::-1]

    def value(self, chances: Sequence[Floats], outcome: str) -> float:
        return float(self.first @ (self.action_values(chances, outcome)[0] * chances[0]).sum(axis=1))

    def draws(self, chances: Sequence[Floats]) -> Floats:
        """How often each arm is drawn in an episode."""
        return np.sum([visits @ each for visits, each in zip(self.visits(chances), chances, strict=True)], axis=0)


_GRAPHS: WeakKeyDictionary[Grounded, Graph] = WeakKeyDictionary()


def graph_of(grounded: Grounded) -> Graph:
    if grounded not in _GRAPHS:
        _GRAPHS[grounded] = _explore(grounded)
    return _GRAPHS[grounded]


def _explore(grounded: Grounded) -> Graph:
    world, tasks = grounded.world, grounded.tables.tasks
    if not world.risk_levels:
        raise WorldError(f"World {world.id} has a continuous risk score, so it has no exact solution. Set risk_levels.")
    _, distinct, counts = np.unique(tasks.view(f"V{tasks.itemsize}"), return_index=True, return_counts=True)
    batch = Batch(grounded, grounded.start(0, distinct))
    batch, arrivals, _ = _after(batch, 1, lambda twins, _: twins.advance(twins.running))
    first, layers = counts / counts.sum() @ arrivals, []
    while len(batch.records):
        following, moves, endings = _after(batch, world.n_arms, lambda twins, arms: twins.take(twins.running, arms))
        layers.append(Layer(batch.episodes, moves, endings))
        batch = following
        if sum(len(layer.states.records) for layer in layers) > MAX_STATES:
            raise _too_large(grounded)
    return Graph(first, layers)


def _after(
    batch: Batch, arms: int, step: Callable[[Batch, Ints], None]
) -> tuple[Batch, sparse.csr_array, dict[str, Floats]]:
    """The distinct states that a step from each state, under each arm, can lead to, and a Layer's other fields."""
    grounded, count = batch.grounded, len(batch.records) * arms
    sources, parts = zip(*_paths(batch, arms, step), strict=True)
    source, reached = np.concatenate(sources), Batch(grounded, _joined(parts))
    weight, done = reached.records["weight"].copy(), reached.records["done"]
    endings = {
        name: np.bincount(source[done], weight[done] * values, count).astype(float).reshape(-1, arms)
        for name, values in grounded.outcomes(grounded.results(reached.records[done])).items()
    }
    reached = reached.copied(np.flatnonzero(~done))
    _forget(reached)
    states = reached.records.view(np.uint8).reshape(-1, layout.EPISODE.itemsize)
    raw = np.hstack([states, reached.episodes.matching.view(np.uint8)])
    _, distinct, target = np.unique(raw.view(f"V{raw.shape[1]}").ravel(), return_index=True, return_inverse=True)
    moves = sparse.csr_array((weight[~done], (source[~done], target)), shape=(count, len(distinct)))
    return reached.copied(distinct), moves, endings


def _paths(batch: Batch, arms: int, step: Callable[[Batch, Ints], None]) -> Iterator[tuple[Ints, Episodes]]:
    """A script's unset bits say no. Each choice that it left so starts another script, in which the answer is yes."""
    source = np.arange(len(batch.records) * arms)
    script, settled, count = np.zeros(len(source), np.uint64), np.zeros(len(source), np.int64), 0
    while len(source):
        if (count := count + len(source)) > MAX_PATHS:
            raise _too_large(batch.grounded)
        twins = batch.copied(source // arms)
        records = twins.records
        records["scripted"], records["script"], records["cursor"], records["weight"] = True, script, 0, 1.0
        step(twins, source % arms)
        if records["cursor"].max() > _MOST_CHOICES:
            raise _too_large(batch.grounded)
        yield source, twins.episodes
        open_choices = records["cursor"] - settled
        choice = np.repeat(settled, open_choices) + position_of_rows(offsets_of(open_choices))
        source, settled = np.repeat(source, open_choices), choice + 1
        script = np.repeat(script, open_choices) | np.uint64(1) << choice.astype(np.uint64)


def _joined(parts: Sequence[Episodes]) -> Episodes:
    records = np.concatenate([part.records.view(np.uint8) for part in parts]).view(layout.EPISODE)  # padding and all
    return Episodes(records, np.concatenate([part.matching for part in parts]))


def _forget(batch: Batch) -> None:
    """Clear whatever can change neither the future nor what a router sees, so that like states merge."""
    records, grounded = batch.records, batch.grounded
    features, world = grounded.features, grounded.world
    read = {*features.logged, *(features.find(name, features.position) for name in parse_rule(world.eligible).features)}
    for name in (*_BYGONES.split(), *({"objections", "repeats"} - read)):
        records[name] = 0
    records["features"][:, [place for name, place in features.position.items() if name not in read]] = 0
    records["calls"][np.arange(layout.MAX_BATCH) >= records["size"][:, None]] = 0
    records["minefield_hits"] = records["minefield_hits"] > 0
    if not (world.agent.loop or "repeats" in read or any(tool.kind == "submit" for tool in world.tools)):
        records["last_call"] = layout.NONE


def _too_large(grounded: Grounded) -> WorldError:
    return WorldError(
        f"World {grounded.world.id} is too large to solve exactly (the limits are {MAX_STATES:,} states, and "
        f"{MAX_PATHS:,} paths in a step). Make it smaller, or set exact=false to sample its truth."
    )
