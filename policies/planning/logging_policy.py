"""A logging policy whose propensities depend on conditions. A plan's file calls it `coin`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Floats
from policies.rules.conditions import Condition
from policies.rules.rule import Rule


@dataclass(frozen=True)
class LoggingPolicy:
    """Randomizes each decision with the propensities of the first condition that holds.

    A live trial hashes its `str()`, so that wording must never change.

    Attributes:
        conditions: The conditions, in order. The last one always holds.
        chances: For each condition, the probability of each arm, control first.
    """

    conditions: tuple[Condition, ...]
    chances: tuple[tuple[float, ...], ...]

    @property
    def choice(self) -> Rule:
        """A rule whose "arm" is the index of the first condition that holds."""
        return Rule(tuple((condition, k) for k, condition in enumerate(self.conditions)))

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features that its conditions read."""
        return self.choice.features

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        """Return the propensities, shape [rows, arms]."""
        return np.array(self.chances)[self.choice.arms(features)]

    def __str__(self) -> str:
        return "; else ".join(f"{list(row)} if {when}" for when, row in zip(self.conditions, self.chances, strict=True))
