"""A world's features: whole numbers in the kernel, and values by name outside it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ope.errors import PolicyError, choices, shown
from ope.files.names import find_name
from sim.definition.world import World, many
from sim.kernel.layout import FEATURES, MAX_BATCH, POINTS, RISK_SCALE


class Features:
    """`logged` are those that a router may read; the world's own rules may read any in `position`."""

    def __init__(self, world: World, most_observed: int) -> None:
        self.logged = tuple(dict.fromkeys(("step", *many(world.features), *world.observed)))
        self.position = {name: k for k, name in enumerate((*FEATURES, *world.observed))}
        self.labels = {"tool": tuple(tool.name for tool in world.all_tools), "point": POINTS}
        self._types = {name: pd.CategoricalDtype(labels) for name, labels in self.labels.items()}
        self.largest = dict.fromkeys(FEATURES, world.max_turns) | dict.fromkeys(world.observed, most_observed)
        self.largest |= {"write": 1, "risk": RISK_SCALE, "calls": MAX_BATCH}
        self.largest |= {name: len(labels) - 1 for name, labels in self.labels.items()}

    def values(self, name: str, codes: Any) -> Any:
        if name in self.labels:
            return pd.Categorical.from_codes(codes, dtype=self._types[name], validate=False)
        return codes / RISK_SCALE if name == "risk" else np.asarray(codes, dtype=np.int64)

    def frame(self, codes: np.ndarray, names: Iterable[str]) -> pd.DataFrame:
        """From the `features` field of episodes or rows."""
        columns = {name: self.values(name, codes[:, self.position[name]]) for name in names}
        return pd.DataFrame(columns, pd.RangeIndex(len(codes)), copy=False)

    def find(self, name: str, among: Iterable[str]) -> str:
        found = find_name(name, among)
        if found is None:
            raise PolicyError(f"The policy reads {shown(name)}, which this world does not log. {choices(name, among)}")
        return found
