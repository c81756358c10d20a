"""A world that is compiled and ready to run, with the methods that start its episodes and read their outcomes."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ope.arrays import Floats, Ints
from ope.errors import choices, shown
from ope.files.names import as_names, find_name, normalised
from ope.log.outcomes import Outcome
from policies.rules.parsing import parse_condition
from policies.rules.rule import Rule, rule
from sim.definition.actors import OPTIONAL_SETTINGS
from sim.definition.checking import check_world
from sim.definition.literals import Binder
from sim.definition.world import World, compute_once
from sim.errors import WorldError, within
from sim.grounding.features import Features, find_feature
from sim.grounding.flawless import play_flawlessly, task_name
from sim.grounding.packing import Packer
from sim.grounding.programs import check_arms, compile_cases
from sim.kernel import layout, stepping
from sim.kernel.layout import Episodes, Records

_CONDITION = np.dtype([("on", "u8"), ("off", "u8"), ("possible", "?")])


class Grounded:
    """A compiled world. Get one from `ground`, which compiles each world only once.

    Attributes:
        world: Its definition.
        tasks: Its `n_tasks` tasks. A listed task that is repeated is the same object each time.
        tables: What the kernel reads.
        features: The names and codes of its features.
        logging_program: The rules of `World.coin`. Leaf k is the k-th rule, counted from 1, and leaf 0 is the default.
        matching_width: The number of columns that `Episodes.matching` needs.
    """

    def __init__(self, world: World) -> None:
        check_world(world)
        self.world, packer = world, Packer(world)
        for number in range(world.n_tasks):
            rng = np.random.default_rng([world.task_seed, number])
            with within(task_name(world, number)):
                task = world.tasks(rng) if callable(world.tasks) else world.tasks[number % len(world.tasks)]
                packer.add_task(task, rng.gamma(world.spread**-2, world.spread**2) if world.spread > 1e-6 else 1.0)
        self.tasks, self.matching_width = packer.tasks, packer.matching_width

        self.features = features = Features(world, packer.largest_observed)
        with within("eligible"):
            eligibility = compile_cases(((parse_condition(world.eligible), 1),), features, features.position)
        with within("coin"):
            cases = tuple((parse_condition(text), leaf) for leaf, text in enumerate(world.coin, start=1))
            self.logging_program = compile_cases(cases, features, features.logged)
        for name, text in world.candidates.items():
            with within(f"candidate {shown(name)}"):
                if isinstance(policy := rule(text), Rule):
                    check_arms(policy, world.n_arms)
                    for feature in policy.features:
                        find_feature(feature, features.logged)

        self.tables = packer.tables(eligibility)
        flawless = self.start(0, np.arange(world.n_tasks))
        play_flawlessly(world, self.tasks, self.tables, flawless)
        # The correct records are whatever a flawless agent leaves, so a task states its goals only once, as calls.
        self.tables.tasks["wanted"] = flawless.records["state"]
        if failed := np.flatnonzero(self.results(flawless.records)["success"] == 0).tolist():
            name = task_name(world, failed[0])
            raise WorldError(f"{name}: even a flawless agent does not meet `success`. Check its facts.")

    def allocate(self, count: int) -> Episodes:
        """Return `count` zeroed episodes, ready for `stepping.start`."""
        return Episodes(np.zeros(count, layout.EPISODE), np.zeros((count, self.matching_width)))

    def start(self, stream: int, numbers: Ints, drift_progress: Floats | float = 1.0) -> Episodes:
        """Return the episodes with these numbers, before their first turn.

        Episode i runs task i modulo the number of tasks. `drift_progress` is the share of the world's `drift` that has
        happened, for all the episodes or for each.
        """
        episodes = self.allocate(len(numbers))
        streams = np.full(len(numbers), stream, dtype=np.uint64)
        stepping.start(self.tables, episodes, np.arange(len(numbers)), streams, numbers, numbers % len(self.tasks))
        episodes.records["error_scale"] = 1 + self.world.drift * drift_progress
        return episodes

    def results(self, records: Records) -> dict[str, Floats]:
        """Return "success", "milestones", "no_minefield" and the world's own outcomes, each of shape [episodes]."""
        state, task, tasks = records["state"], records["task"], self.tables.tasks
        no_minefield = records["minefield_hits"] == 0
        results = {
            "success": (state ^ tasks["wanted"][task]) & tasks["records"][task] == 0,
            "milestones": records["score"] * no_minefield,
            "no_minefield": no_minefield,
        }
        for name, conditions in self._conditions.items():
            own = conditions[task]
            results[name] = own["possible"] & ((own["on"] & ~state) | (own["off"] & state) == 0)
        return {name: values.astype(float) for name, values in results.items()}

    def outcomes(self, records: Records) -> dict[str, Floats]:
        """Return `results` as a log's columns, primary outcome first, leaving out those that this world never uses."""
        results = self.results(records)
        primary = results.pop(self.world.score)
        if not self.world.minefields:
            del results["no_minefield"]
        if not len(self.tables.milestones):
            del results["milestones"]
        return {"outcome": primary} | {f"outcome_{name}": values for name, values in results.items()}

    @cached_property
    def outcome_names(self) -> list[str]:
        """The outcome columns of a log, with the primary one first."""
        return list(self.outcomes(self.allocate(0).records))

    def find_outcome(self, asked: str | None, lower_is_better: Iterable[str] = ()) -> Outcome:
        """Return the outcome that `asked` names, with the direction that `lower_is_better` gives it.

        Names may leave out the prefix "outcome_". None is the primary outcome.
        """
        columns = {name.removeprefix("outcome_"): name for name in self.outcome_names} | {self.world.score: "outcome"}
        found = find_name(normalised(asked or "outcome").removeprefix("outcome_"), columns)
        if found is None:
            raise WorldError(f"World {self.world.id} has no outcome {shown(asked)}. {choices(str(asked), columns)}")
        lower = [self.find_outcome(name).name for name in as_names(lower_is_better)]
        return Outcome(columns[found], columns[found] in lower)

    @cached_property
    def _conditions(self) -> dict[str, Records]:
        """The masks of each outcome that is defined by literals, shape [tasks]."""
        named, binder = {"success": self.world.success} if self.world.success else {}, Binder()
        return {
            name: np.array([task.condition(binder.bind(texts)) for task in self.tasks], _CONDITION)
            for name, texts in (named | dict(self.world.outcomes)).items()
        }

    @cached_property
    def call_texts(self) -> np.ndarray:
        """The text of each call in `tables.calls`. One more entry follows, which the index NONE selects."""
        texts = [task.call_text(call) for task in dict.fromkeys(self.tasks) for call in task.calls]
        return np.array([*texts, "(a call that names no tool or thing of this task)"], dtype=object)

    def proposal_texts(self, calls: np.ndarray, n_calls: np.ndarray) -> np.ndarray:
        """Return the text of each proposal, whose calls are the first `n_calls` in its row of `calls`."""
        texts = self.call_texts[calls[:, 0]]
        for k in range(1, n_calls.max(initial=0)):
            texts[n_calls > k] += "; " + self.call_texts[calls[n_calls > k, k]]
        return texts

    @cached_property
    def digest(self) -> str:
        """A hash of the tasks, rules, agent and treatments, which tells apart worlds that share an id."""
        digest = hashlib.sha256()
        arrays: list[Any] = [*self.tables[:-1], *self.tables.eligibility, *self._conditions.values()]
        for array in arrays:
            if array.dtype.names is None:
                digest.update(array.tobytes())
            for name in array.dtype.names or ():
                if name not in OPTIONAL_SETTINGS or array[name].any():
                    digest.update(array[name].tobytes())
        return digest.hexdigest()


def ground(world: World, source: object = None) -> Grounded:
    """Check and compile a world, or return the result from the first time. Errors start with `source`, if given."""
    with within(source or f"World {world.id}"):
        return compute_once(world, "_grounded", lambda: Grounded(world))
