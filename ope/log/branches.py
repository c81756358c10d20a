"""The structure of a log of branches, in which the policies share each run until they part.

Such a log is a regime log, with an episode for each root and policy. A root is a block. `PATH` numbers the run that a
row's episode is on after its decision, so episodes of one root with the same number there have been one run so far.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints

PATH = "post_path"


@dataclass(frozen=True)
class Branches:
    """Which episodes and rows of a log are copies of one another.

    Attributes:
        root: Each episode's root, numbered from 0, shape [episodes].
        offsets: Where each episode's rows start, shape [episodes + 1].
        after: The column `PATH`, shape [rows].
    """

    root: Ints
    offsets: Ints
    after: Floats

    @cached_property
    def first_on_path(self) -> Ints:
        """For each episode, the first of those that were one run with it to the end, shape [episodes]."""
        return _first_alike(self.root, self.after[self.offsets[1:] - 1])

    def by_path(self, weights: Floats) -> Floats:
        """Give the first episode on each path the weights of them all, so that no copy counts as further evidence."""
        return np.bincount(self.first_on_path, weights, len(weights)).astype(float)

    def shares_arms(self, arm: Ints) -> bool:
        """Return whether any two episodes drew different arms, shape [rows], and yet went on as one run."""
        return bool((arm != arm[_first_alike(self.first_of_call, self.after)]).any())

    @cached_property
    def first_of_call(self) -> Ints:
        """For each row, the first of those that hold the same call of the same run, shape [rows]."""
        lengths, before = np.diff(self.offsets), np.roll(self.after, 1)
        before[self.offsets[:-1]] = -1
        step = np.arange(len(before)) - np.repeat(self.offsets[:-1], lengths)
        return _first_alike(np.repeat(self.root, lengths), step, before)


def _first_alike(*keys: np.ndarray) -> Ints:
    """Return, for each position, the first position at which all the keys are the same as there."""
    positions = pd.Series(np.arange(len(keys[0])))
    return positions.groupby(list(keys), dropna=False).transform("first").to_numpy(np.int64)
