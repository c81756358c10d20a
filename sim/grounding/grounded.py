"""A world made ready to run: its tables, and the way to start episodes and read their outcomes."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ope.arrays import Floats, Ints
from ope.errors import PolicyError, choices, shown
from ope.files.names import as_names, find_name, normalised
from ope.log.outcomes import Outcome
from policies.rules.parsing import parse_condition
from policies.rules.rule import Rule, rule
from sim.definition.checking import check_world
from sim.definition.literals import bound
from sim.definition.world import World, many
from sim.errors import WorldError, within
from sim.grounding.features import Features
from sim.grounding.flawless import play_flawlessly, task_name
from sim.grounding.packing import Packer, Row
from sim.grounding.programs import program
from sim.grounding.task import GroundTask
from sim.kernel import layout, stepping
from sim.kernel.layout import Episodes, Program, Records, Tables

_CONDITION = np.dtype([("on", "u8"), ("off", "u8"), ("possible", "?")])


@dataclass(frozen=True, eq=False)
class Grounded:
    world: World  # a copy, so that the cache can let go of the original
    tasks: list[GroundTask]
    tables: Tables
    features: Features
    coin: Program  # leaf k is the world's k-th propensity, counted from 1
    matching_width: int

    def blank(self, count: int) -> Episodes:
        return Episodes(np.zeros(count, layout.EPISODE), np.zeros((count, self.matching_width)))

    def start(self, stream: int, numbers: Ints, drifted: Floats | float = 1.0) -> Episodes:
        """Episode i runs task i modulo their number. `drifted` is how far the agent's drift has gone."""
        episodes = self.blank(len(numbers))
        streams = np.full(len(numbers), stream, dtype=np.uint64)
        stepping.start(self.tables, episodes, np.arange(len(numbers)), streams, numbers, numbers % len(self.tasks))
        episodes.records["haste"] = 1 + self.world.drift * drifted
        return episodes

    def results(self, records: Records) -> dict[str, Floats]:
        """Of episodes that are over, by name."""
        state, task, tasks = records["state"], records["task"], self.tables.tasks
        unharmed = records["minefield_hits"] == 0
        results = {
            "success": (state ^ tasks["wanted"][task]) & tasks["records"][task] == 0,
            "milestones": records["score"] * unharmed,
            "no_minefield": unharmed,
        }
        for name, conditions in self._conditions.items():
            own = conditions[task]
            results[name] = own["possible"] & ((own["on"] & ~state) | (own["off"] & state) == 0)
        return {name: values.astype(float) for name, values in results.items()}

    def outcomes(self, results: dict[str, Floats]) -> dict[str, Floats]:
        """The results that mean something in this world, as a log's columns, the primary one first."""
        idle = {self.world.score: True, "no_minefield": not self.world.minefields}
        idle.setdefault("milestones", not len(self.tables.milestones))
        others = {f"outcome_{name}": values for name, values in results.items() if not idle.get(name)}
        return {"outcome": results[self.world.score], **others}

    @cached_property
    def outcome_names(self) -> list[str]:
        return list(self.outcomes(self.results(self.blank(0).records)))

    def outcome_named(self, asked: str | None) -> str:
        """With or without its prefix. None is the primary outcome."""
        short = {name.removeprefix("outcome_"): name for name in self.outcome_names} | {self.world.score: "outcome"}
        found = find_name(normalised(asked or "outcome").removeprefix("outcome_"), short)
        if found is None:
            raise WorldError(f"World {self.world.id} has no outcome {shown(asked)}. {choices(str(asked), short)}")
        return short[found]

    def find_outcome(self, asked: str | None, lower_is_better: Iterable[str]) -> Outcome:
        """Return the outcome that `asked` names, with the direction that `lower_is_better` gives it."""
        name = self.outcome_named(asked)
        return Outcome(name, name in [self.outcome_named(each) for each in as_names(lower_is_better)])

    @cached_property
    def _conditions(self) -> dict[str, Records]:
        named = {"success": self.world.success} if self.world.success else {}
        return {
            name: np.array([task.condition(bound(many(texts))) for task in self.tasks], _CONDITION)
            for name, texts in (named | dict(self.world.outcomes)).items()
        }

    @cached_property
    def digest(self) -> str:
        """Of the tasks, rules, agent and treatments."""
        digest = hashlib.sha256()
        arrays: list[Any] = [*self.tables[:-1], *self.tables.eligibility, *self._conditions.values()]
        for array in arrays:
            for column in [array[name] for name in array.dtype.names] if array.dtype.names else [array]:
                digest.update(column.tobytes())
        return digest.hexdigest()


_GROUNDED: WeakKeyDictionary[World, Grounded] = WeakKeyDictionary()


def ground(world: World, source: object = None) -> Grounded:
    """`source` says where the world came from, for messages."""
    if world not in _GROUNDED:
        with within(source or f"World {world.id}"):
            _GROUNDED[world] = _ground(replace(world))
    return _GROUNDED[world]


def _ground(world: World) -> Grounded:
    check_world(world)
    packer, tasks, rows = Packer(world), [], []
    packed: dict[int, tuple[GroundTask, Row]] = {}  # a task that comes up again is stored once
    for number in range(world.n_tasks):
        rng = np.random.default_rng([world.task_seed, number])
        with within(task_name(world, number)):
            task = world.tasks(rng) if callable(world.tasks) else world.tasks[number % len(world.tasks)]
            if id(task) not in packed:
                packed[id(task)] = (its_ground := GroundTask(world, task)), packer.pack(its_ground)
        scale = rng.gamma(world.spread**-2, world.spread**2) if world.spread > 1e-6 else 1.0
        tasks.append(packed[id(task)][0])
        rows.append(packed[id(task)][1] | {"difficulty": task.difficulty * scale})

    features = Features(world, most_observed=max(_most_observed(row) for _, row in packed.values()))
    with within("eligible"):
        eligibility = program(((parse_condition(world.eligible), 1),), features, features.position)
    with within("coin"):
        coin = program(
            tuple((parse_condition(text), k + 1) for k, text in enumerate(world.coin)), features, features.logged
        )
    for name, text in world.candidates.items():
        with within(f"candidate {shown(name)}"):
            _check_candidate(text, world, features)
    grounded = Grounded(world, tasks, packer.tables(rows, eligibility), features, coin, packer.matching_width)
    flawless = grounded.start(0, np.arange(world.n_tasks))
    play_flawlessly(world, tasks, grounded.tables, flawless)
    # The wanted records are whatever a flawless agent leaves, so goals are stated once, as calls.
    grounded.tables.tasks["wanted"] = flawless.records["state"]
    for number in np.flatnonzero(grounded.results(flawless.records)["success"] == 0).tolist():
        raise WorldError(f"{task_name(world, number)}: even a flawless agent does not meet `success`. Check its facts.")
    return grounded


def _most_observed(task: Row) -> int:
    return max(bits.bit_count() + fixed for bits, fixed in zip(task["observed"], task["observed_always"], strict=True))


def _check_candidate(text: str, world: World, features: Features) -> None:
    if isinstance(policy := rule(text), Rule):
        check_arms(policy, world)
        for name in policy.features:
            features.find(name, features.logged)


def check_arms(policy: Rule, world: World) -> None:
    if policy.n_arms > world.n_arms:
        raise PolicyError(
            f"The rule {shown(policy)} picks arm {policy.n_arms - 1}, but this world's arms are 0 to "
            f"{world.n_arms - 1}. Keep it to those."
        )
