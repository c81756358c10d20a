"""A logging policy: the chances of the arms, by rule."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Floats
from policies.rules.conditions import Condition
from policies.rules.rule import Rule


@dataclass(frozen=True)
class Coin:
    """The first condition that holds gives the chances, and the last always does."""

    conditions: tuple[Condition, ...]
    chances: tuple[tuple[float, ...], ...]

    @property
    def choice(self) -> Rule:
        """Its "arm" is the number of the condition."""
        return Rule(tuple((condition, k) for k, condition in enumerate(self.conditions)))

    @property
    def features(self) -> tuple[str, ...]:
        return self.choice.features

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return np.array(self.chances)[self.choice.arms(features)]

    def __str__(self) -> str:
        return "; else ".join(
            f"{list(chances)} if {when}" for when, chances in zip(self.conditions, self.chances, strict=True)
        )
