"""`rule`, which turns text into a deterministic policy."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints
from ope.errors import PolicyError, shown
from ope.files.cells import parse_number
from ope.log.assignment import MAX_ARMS
from ope.policy import Logged, Policy
from policies.rules.conditions import ALWAYS, NEVER, Cases, Condition, features_of
from policies.rules.parsing import parse


@dataclass(frozen=True, repr=False)
class Rule:
    """A policy that takes the arm of the first case whose condition holds, or control if none holds.

    `str()` gives text that `rule` parses back. Plan hashes include that text, so its format must never change.
    """

    cases: Cases

    @classmethod
    def of(cls, cases: Iterable[tuple[Condition, int]]) -> "Rule":
        """Make a rule, dropping the cases that cannot affect a decision."""
        kept = [case for case in cases if case[0] != NEVER]
        kept = kept[: next((k + 1 for k, case in enumerate(kept) if case[0] == ALWAYS), None)]
        while kept and kept[-1][1] == 0:
            kept.pop()
        return cls(tuple(kept))

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features that it reads."""
        return tuple(sorted({name for condition, _ in self.cases for name in features_of(condition)}))

    @property
    def n_arms(self) -> int:
        """One more than the highest arm that it takes, and at least 2."""
        return max([2, *(arm + 1 for _, arm in self.cases)])

    def arms(self, features: pd.DataFrame) -> Ints:
        """Return the arm that it takes on each row, shape [rows]."""
        arms = np.zeros(len(features), dtype=np.int64)
        for condition, arm in reversed(self.cases):
            arms[condition.holds(features)] = arm
        return arms

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        """Return its choices as probabilities of 0 or 1, shape [rows, arms]."""
        return np.eye(self.n_arms).take(self.arms(features), axis=0)

    def __str__(self) -> str:
        if [arm for _, arm in self.cases] in ([], [1]):
            return str(self.cases[0][0]) if self.cases else "never"
        cases, otherwise = self.cases, 0
        if len(cases) > 1 and cases[-1][0] == ALWAYS:
            cases, otherwise = cases[:-1], cases[-1][1]
        return "".join(f"{arm} if {condition} else " for condition, arm in cases) + str(otherwise)

    def __repr__(self) -> str:
        return f"rule({str(self)!r})"


@dataclass(frozen=True, repr=False)
class RandomRule:
    """A policy that reads no feature, and draws each treatment at a fixed rate. `rule` parses its `str()`."""

    rates: tuple[float, ...]
    features: tuple[str, ...] = ()

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        """Return the same probabilities on every row, shape [rows, arms]."""
        return np.tile([max(1 - sum(self.rates), 0), *self.rates], (len(features), 1))

    def __str__(self) -> str:
        return "random " + "/".join(map(repr, self.rates))

    def __repr__(self) -> str:
        return f"rule({str(self)!r})"


def _parse_random(text: str) -> RandomRule:
    """Parse "random RATE", or "random RATE/RATE/..." for several treatments."""
    rates = [parse_number(part) for part in text.strip().removeprefix("random").split("/")]
    valid = [rate for rate in rates if rate is not None and rate >= 0]
    if len(valid) < len(rates) or len(valid) >= MAX_ARMS or sum(valid) > 1 + 1e-9:
        raise PolicyError(
            f"The rule {shown(text)} is refused: give a probability for each treatment, adding up to at most 1, "
            "as in: random 0.3, or random 0.2/0.1."
        )
    return RandomRule(tuple(valid))


def parse_rule(text: str) -> Rule:
    """Parse a rule. Unlike `rule`, this does not treat "logged" specially."""
    return Rule.of(parse(text))


def rule(text: str) -> Policy:
    """Make a policy from text. The text is parsed, and never executed. docs/policies.md lists the syntax.

    Args:
        text: One of these:

            - A condition, such as "kind in ['a', 'b'] or size >= 2". The policy takes arm 1 where it holds.
            - A choice among arms, such as "2 if size > 9 else 1 if size > 3 else 0".
            - "never" or "always".
            - "random 0.3", which reviews each call with that probability, or "random 0.2/0.1" for two treatments.
            - "logged", which is the logging policy of whichever log it is evaluated on.

    Returns:
        The policy. Its `str()` is text that parses back to it.

    Raises:
        PolicyError: If the text is not a rule, or reads a column that is not known before the decision.

    Examples:
        >>> import pandas as pd, policies
        >>> policies.rule("risk > 0.5").probabilities(pd.DataFrame({"risk": [0.2, 0.9]})).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    if re.match(r"\s*random\s+[\d.]", text):
        return _parse_random(text)
    return Logged() if text.strip() == "logged" else parse_rule(text)
