"""A batch of episodes of the simulated agent, stepped from one decision point to the next."""

import hashlib
from collections.abc import Callable

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints
from sim.kernel import stepping
from sim.kernel.layout import MESSAGE, WRITE, Records
from sim.tables import ground
from sim.world import World

FEATURES = ("tool", "write", "risk", "errors", "repeats", "objections")


def stream_key(seed: int, stream: str) -> int:
    """One seed gives unrelated random numbers in streams of different names."""
    return int.from_bytes(hashlib.sha256(f"{stream}:{seed}".encode()).digest()[:8], "little")


class Batch:
    """`watch` is called after every turn, messages included, with the episodes that took it and their arms."""

    def __init__(
        self,
        world: World,
        key: int,
        numbers: Ints,
        tasks: Ints,
        watch: Callable[[Records, Ints], None] | None = None,
    ) -> None:
        self.world, self.grounded, self._watch = world, ground(world), watch
        self._tables = self.grounded.tables
        self._tools = pd.CategoricalDtype([tool.name for tool in world.tools])
        self.episodes = self.grounded.start(key, numbers, tasks)
        # The first turn is a decision point even if it is a message, so that every episode has a row.
        self.active = np.arange(len(numbers))
        stepping.offer(self._tables, self.episodes, self.active)

    def of_call(self, field: str, among: Ints | None = None) -> np.ndarray:
        """A property of the call that each active episode proposes."""
        return self._tables.calls[field][self.episodes["call"][self.active if among is None else among]]

    def of_episode(self, field: str) -> np.ndarray:
        return self.episodes[field][self.active]

    def feature(self, name: str) -> pd.Categorical | np.ndarray:
        if name == "tool":
            return pd.Categorical.from_codes(self.of_call("tool"), dtype=self._tools)
        return (self.of_call("kind") == WRITE).astype(np.int32) if name == "write" else self.of_episode(name)

    def features(self, names: tuple[str, ...] = ("step", *FEATURES)) -> pd.DataFrame:
        """What a router sees. An approved review changes none of it."""
        return pd.DataFrame({name: self.feature(name) for name in names}, pd.RangeIndex(len(self.active)), copy=False)

    def decide(self, chance_of_review: Floats) -> Ints:
        """Resolve the proposed calls, and return the arms drawn. Call `advance` next."""
        arms = self._resolve(self.active, np.array(chance_of_review, dtype=float))
        self.episodes["step"][self.active] += 1
        return arms

    def advance(self) -> None:
        """Play on, through any messages, to each episode's next call or its end."""
        moving = self.active
        while len(moving := moving[~self.episodes["done"][moving]]):
            stepping.offer(self._tables, self.episodes, moving)
            moving = moving[self.of_call("kind", moving) == MESSAGE]
            self._resolve(moving, np.zeros(len(moving)))
        self.active = self.active[~self.of_episode("done")]

    def _resolve(self, among: Ints, chance_of_review: Floats) -> Ints:
        arms = stepping.decide(self._tables, self.episodes, among, chance_of_review)
        if self._watch is not None:
            self._watch(self.episodes[among], arms)
        return arms
