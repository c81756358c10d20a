"""A world's features, which are integer codes in the kernel and named columns outside it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ope.errors import PolicyError, choices, shown
from ope.files.names import find_name
from sim.definition.limits import FEATURES
from sim.definition.literals import as_tuple
from sim.definition.world import World
from sim.kernel.layout import MAX_BATCH, POINTS, RISK_SCALE


class Features:
    """The names, positions and codes of one world's features.

    Attributes:
        logged: The features that a log has and a router may read, starting with "step".
        position: The index of every feature in an episode's `features`. The rule `World.eligible` may read any of them.
        labels: The label of each code, for the categorical features.
        largest: The largest code of each feature.
    """

    def __init__(self, world: World, largest_observed: int) -> None:
        self.logged = tuple(dict.fromkeys(("step", *as_tuple(world.features), *world.observed)))
        self.position = {name: k for k, name in enumerate((*FEATURES, *world.observed))}
        self.labels = {"tool": tuple(tool.name for tool in world.all_tools), "point": POINTS}
        self._types = {name: pd.CategoricalDtype(labels) for name, labels in self.labels.items()}
        self.largest = dict.fromkeys(FEATURES, world.max_turns) | dict.fromkeys(world.observed, largest_observed)
        self.largest |= {"write": 1, "risk": RISK_SCALE, "calls": MAX_BATCH}
        self.largest |= {name: len(labels) - 1 for name, labels in self.labels.items()}

    def decode(self, name: str, codes: Any) -> Any:
        """Return the values of one feature, as a log has them, from an array of its codes."""
        if name in self.labels:
            return pd.Categorical.from_codes(codes, dtype=self._types[name], validate=False)
        return codes / RISK_SCALE if name == "risk" else np.asarray(codes, dtype=np.int64)

    def frame(self, codes: np.ndarray, names: Iterable[str]) -> pd.DataFrame:
        """Return a table of the named features. `codes` has shape [rows, features], as in episodes' `features`."""
        columns = {name: self.decode(name, codes[:, self.position[name]]) for name in names}
        return pd.DataFrame(columns, pd.RangeIndex(len(codes)), copy=False)


def find_feature(name: str, among: Iterable[str]) -> str:
    """Return the feature that a policy means by `name`, whatever its case, or raise a `PolicyError`."""
    found = find_name(name, among)
    if found is None:
        raise PolicyError(f"The policy reads {shown(name)}, which this world does not log. {choices(name, among)}")
    return found
