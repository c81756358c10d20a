"""A rule as a policy."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Floats
from ope.policy import Logged, Policy
from policies.rules.conditions import Condition, features_of
from policies.rules.parsing import parse


@dataclass(frozen=True, repr=False)
class Rule:
    """Reviews (arm 1) exactly where its condition holds. `str` gives text that `rule` reads back."""

    condition: Condition

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(sorted(features_of(self.condition)))

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        review = self.condition.holds(features).astype(float)
        return np.column_stack([1 - review, review])

    def __str__(self) -> str:
        return str(self.condition)

    def __repr__(self) -> str:
        return f"rule({str(self)!r})"


def rule(text: str) -> Policy:
    """`never`, `always`, `logged`, or a condition such as "kind in ['a', 'b'] or size >= 2"."""
    return Logged() if text.strip() == "logged" else Rule(parse(text))
