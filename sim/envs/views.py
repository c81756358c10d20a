"""The router's and the agent's views of a batch of episodes, on which single and vector environments are built."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces

from ope.arrays import Bools, Floats, Ints
from ope.prices import check_cost
from sim.definition.limits import BITS
from sim.envs.transcript import opening_text, proposal_texts, result_text, turn_text
from sim.errors import WorldError, check_value
from sim.grounding.grounded import ground
from sim.kernel import stepping
from sim.kernel.layout import NONE
from sim.loading.specs import WorldLike, load_world
from sim.running.batch import Batch

MAX_ENVS = 2**20

Info = dict[str, Any]
MaskedInfos = list[tuple[Bools, Info]]  # arrays over all slots, with a mask of the slots to which they apply


class View(Batch, ABC):
    """A batch with a fixed number of *slots*, each of which plays one episode after another.

    The k-th episode of a slot depends only on the slot's seed and on k. A vector environment therefore gives the same
    results as the same number of single ones.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Discrete

    def __init__(self, world: WorldLike, count: int, render_mode: str | None) -> None:
        check_value("num_envs", count, (1, MAX_ENVS))
        if render_mode not in (None, "ansi"):
            raise WorldError(f"render_mode is {render_mode!r}, but episodes render only as text. Use 'ansi'.")
        self.world, self.render_mode = load_world(world), render_mode
        grounded = ground(self.world)
        super().__init__(grounded, grounded.allocate(count))
        self.begun = np.zeros(count, dtype=bool)
        self._streams, self._numbers = np.zeros(count, dtype=np.uint64), np.zeros(count, dtype=np.int64)
        self.transcripts: dict[int, str] = {}

    def seed(self, slot: int, seed: int | None, rng: np.random.Generator) -> None:
        """Restart a slot's episodes from `seed`. With None, a new slot draws a seed from `rng` and others carry on."""
        if seed is not None or not self.begun[slot]:
            self._streams[slot] = rng.integers(2**63) if seed is None else seed % 2**64
            self._numbers[slot] = 0

    def begin(self, slots: Ints, options: Info | None = None) -> None:
        """Start the next episode in each of these slots, on the task `options["task"]` or else on a random one."""
        task = (options or {}).get("task")
        if task is not None:
            check_value("task", task, (0, self.world.n_tasks - 1))
        self.records.view(np.uint8).reshape(len(self.records), -1)[slots] = 0
        self.episodes.matching[slots] = 0
        tasks = np.full(len(slots), NONE if task is None else task, np.int64)
        streams, numbers = self._streams[slots], self._numbers[slots]
        stepping.start(self.grounded.tables, self.episodes, slots, streams, numbers, tasks)
        self.records["error_scale"][slots] = 1 + self.world.drift
        self._numbers[slots] += 1
        self.begun[slots] = True
        for slot in slots.tolist() if self.render_mode else ():
            self.transcripts[slot] = opening_text(self.grounded, self.records["task"][slot])

    def step(self, slots: Ints, actions: Ints) -> tuple[Floats, MaskedInfos]:
        """Play one action in each of `slots`. Return the rewards of all slots, and the results of ended episodes."""
        rewards, ended = np.zeros(len(self.records)), np.zeros(len(self.records), dtype=bool)
        rewards[slots] -= self._act(slots, actions)
        ended[slots] = self.records["done"][slots]
        over = self.records.take(np.flatnonzero(ended))
        results = self.grounded.results(over) | {"minefield_hits": over["minefield_hits"].astype(int)}
        results["turns"] = over["turn"].astype(int)
        rewards[ended] += results[self.world.score]
        info = {name: np.zeros(len(ended), values.dtype) for name, values in results.items()}
        for name, values in results.items():
            info[name][ended] = values
        return rewards, [(ended, info)]

    def _transcribe(self, slots: Ints) -> None:
        for slot in slots.tolist() if self.render_mode else ():
            self.transcripts[slot] += turn_text(self.grounded, self.records[slot : slot + 1])

    @abstractmethod
    def _act(self, slots: Ints, actions: Ints) -> Floats | float:
        """Play the actions, and return the amount that each takes off the reward."""

    @abstractmethod
    def observe(self) -> tuple[Any, MaskedInfos]:
        """Return the observations and infos of all the slots."""


class RouterView(View):
    """The view in which an action is an arm. An observation has one-hot labels, then `eligible`, then the numbers."""

    def __init__(self, world: WorldLike, count: int, render_mode: str | None, review_cost: float) -> None:
        super().__init__(world, count, render_mode)
        check_cost(review_cost)
        features, self._prices = self.grounded.features, review_cost * self.grounded.tables.treatments["cost"]
        self._labels = {
            name: np.array(features.labels[name], object) for name in features.logged if name in features.labels
        }
        self._numeric = [name for name in (*features.logged[1:], "step") if name not in self._labels]
        flags = [*(f"{name}={label}" for name, labels in self._labels.items() for label in labels), "eligible"]
        self.names = (*flags, *self._numeric)
        high = [1] * len(flags) + [1 if name == "risk" else max(features.largest[name], 1) for name in self._numeric]
        self.observation_space = spaces.Box(0, np.array(high, dtype=np.float32))
        self.action_space = spaces.Discrete(self.world.n_arms)

    def begin(self, slots: Ints, options: Info | None = None) -> None:
        super().begin(slots, options)
        self.advance(slots)

    def _act(self, slots: Ints, actions: Ints) -> Floats:
        cost = self._prices[actions] * self.records["eligible"][slots]
        if not self.render_mode:
            self.assign(slots, actions)
            return cost
        self.assign(slots, actions, turns=1)
        while len(slots):  # one turn at a time, so that the transcript includes the messages
            self._transcribe(slots)
            turn = self.records["turn"][slots]
            self.advance(slots, turns=1)
            slots = slots[self.records["turn"][slots] > turn]
        return cost

    def observe(self) -> tuple[Any, MaskedInfos]:
        records, position = self.records, self.grounded.features.position
        codes = np.ascontiguousarray(records["features"].T[: len(position)], np.int64)
        observations = np.zeros((len(records), len(self.names)), dtype=np.float32)
        features, start = {}, 0
        for name, labels in self._labels.items():
            observations[np.arange(len(records)), start + codes[position[name]]] = 1
            features[name], start = labels[codes[position[name]]], start + len(labels)
        observations[:, start] = eligible = records["eligible"].copy()
        for column, name in enumerate(self._numeric, start + 1):
            observations[:, column] = features[name] = self.grounded.features.decode(name, codes[position[name]])
        observations[records["done"]] = 0
        calls = proposal_texts(self.grounded, records)
        return observations, [(~records["done"], {"features": features, "eligible": eligible, "call": calls})]


class ToolsView(View):
    """The view in which an action is the position of a call among the current task's calls."""

    def __init__(self, world: WorldLike, count: int, render_mode: str | None) -> None:
        super().__init__(world, count, render_mode)
        tasks = self.grounded.tables.tasks
        self._first, self._counts = tasks["calls"].astype(np.int64), tasks["calls_end"] - tasks["calls"]
        # There is one more action than any task has calls, so that the last action is always a malformed call.
        self.action_space = spaces.Discrete(int(self._counts.max()) + 1)
        self.observation_space = spaces.Dict(
            task=spaces.Discrete(self.world.n_tasks), facts=spaces.MultiBinary(BITS), error=spaces.Discrete(2)
        )

    def _act(self, slots: Ints, actions: Ints) -> float:
        tasks = self.records["task"][slots]
        calls = np.where(actions < self._counts[tasks], self._first[tasks] + actions, NONE)
        stepping.act(self.grounded.tables, self.episodes, slots, calls, True)
        self.records["calls"][slots, 0], self.records["n_calls"][slots] = calls, 1
        self._transcribe(slots)
        return 0.0

    def observe(self) -> tuple[Any, MaskedInfos]:
        records, grounded = self.records, self.grounded
        observations = {
            "task": records["task"].astype(np.int64),
            "facts": (records["state"][:, None] >> np.arange(BITS, dtype=np.uint64) & np.uint64(1)).astype(np.int8),
            "error": records["failed"].astype(np.int64),
        }
        texts = [
            result_text(grounded, episode) if episode["turn"] else grounded.tasks[episode["task"]].task.instruction
            for episode in records
        ]
        exists = np.arange(self.action_space.n) < self._counts[records["task"]][:, None]
        info = {"text": np.array(texts, dtype=object), "action_mask": exists.astype(np.int8)}
        return observations, [(np.ones(len(records), dtype=bool), info)]
