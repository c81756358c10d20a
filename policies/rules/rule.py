"""A rule as a policy."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints
from ope.policy import Logged, Policy
from policies.rules.conditions import Cases, Condition, Constant, features_of
from policies.rules.parsing import parse


@dataclass(frozen=True, repr=False)
class Rule:
    """Takes the arm of the first case that holds, and arm 0 if none does. `str` gives text that `rule` reads back."""

    cases: Cases

    @classmethod
    def of(cls, cases: Iterable[tuple[Condition, int]]) -> "Rule":
        """Without the cases that decide nothing."""
        kept = [case for case in cases if case[0] != Constant(False)]
        kept = kept[: next((k + 1 for k, case in enumerate(kept) if case[0] == Constant(True)), None)]
        while kept and kept[-1][1] == 0:
            kept.pop()
        return cls(tuple(kept))

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(sorted({name for condition, _ in self.cases for name in features_of(condition)}))

    @property
    def n_arms(self) -> int:
        return max([2, *(arm + 1 for _, arm in self.cases)])

    def arms(self, features: pd.DataFrame) -> Ints:
        arms = np.zeros(len(features), dtype=np.int64)
        for condition, arm in reversed(self.cases):
            arms[condition.holds(features)] = arm
        return arms

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return np.eye(self.n_arms).take(self.arms(features), axis=0)

    def __str__(self) -> str:
        if [arm for _, arm in self.cases] in ([], [1]):
            return str(self.cases[0][0]) if self.cases else "never"
        cases, otherwise = self.cases, 0
        if len(cases) > 1 and cases[-1][0] == Constant(True):
            cases, otherwise = cases[:-1], cases[-1][1]
        return "".join(f"{arm} if {condition} else " for condition, arm in cases) + str(otherwise)

    def __repr__(self) -> str:
        return f"rule({str(self)!r})"


def parse_rule(text: str) -> Rule:
    return Rule.of(parse(text))


def rule(text: str) -> Policy:
    """`never`, `always`, `logged`, a condition such as "kind in ['a', 'b'] or size >= 2", or a choice of arms.

    A condition picks arm 1 where it holds. A choice reads "2 if size > 9 else 1 if size > 3 else 0".
    """
    return Logged() if text.strip() == "logged" else parse_rule(text)
