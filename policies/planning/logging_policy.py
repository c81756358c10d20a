"""A logging policy whose propensities depend on conditions. A plan's file calls it `coin`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ope.arms import Arms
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
        arms: The names of those arms, if they have any.
    """

    conditions: tuple[Condition, ...]
    chances: tuple[tuple[float, ...], ...]
    arms: Arms | None = None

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
        return np.array(self.chances)[self.choice.choose(features)]

    def as_table(self) -> dict[str, Any]:
        """Return it as a plan's [coin] table: for each condition, a list of probabilities or a dict of them by name."""
        return {str(when): self._spelled(row) for when, row in zip(self.conditions, self.chances, strict=True)}

    def _spelled(self, row: tuple[float, ...]) -> Any:
        return dict(zip(self.arms, row, strict=True)) if self.arms else list(row)

    def __str__(self) -> str:
        pairs = zip(self.conditions, self.chances, strict=True)
        return "; else ".join(f"{self._spelled(row)} if {when}" for when, row in pairs)
