"""`rule`, which turns text into a deterministic policy."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from ope.arms import MAX_ARMS, Arms, one_hot
from ope.arrays import Floats, Ints
from ope.errors import PolicyError, shown
from ope.files.cells import parse_number
from ope.policy import Logged, Policy
from policies.rules.conditions import ALWAYS, NEVER, Cases, Condition, features_of, joined, negation
from policies.rules.parsing import parse


@dataclass(frozen=True, repr=False)
class Rule:
    """A policy that takes the arm of the first case whose condition holds, or control if none holds.

    `str()` gives text that `rule` parses back. Plan hashes include that text, so its format must never change.

    Attributes:
        cases: Each condition, with the column of `probabilities` that it chooses.
        arms: The arm in each column, if it names any. Otherwise the columns are a log's arms, in order.
    """

    cases: Cases
    arms: Arms | None = None

    @classmethod
    def of(cls, cases: Iterable[tuple[Condition, int]], arms: Arms | None = None) -> "Rule":
        """Make a rule, dropping the cases that cannot affect a decision."""
        kept = [case for case in cases if case[0] != NEVER]
        kept = kept[: next((k + 1 for k, case in enumerate(kept) if case[0] == ALWAYS), None)]
        while kept and kept[-1][1] == 0:
            kept.pop()
        return cls(tuple(kept), arms if arms and arms.named else None)

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features that it reads."""
        return tuple(sorted({name for condition, _ in self.cases for name in features_of(condition)}))

    @property
    def n_arms(self) -> int:
        """The number of columns of `probabilities`: one more than the highest that it takes, and at least 2."""
        return len(self.arms) if self.arms else max([2, *(arm + 1 for _, arm in self.cases)])

    def numbered(self, arms: Arms) -> "Rule":
        """Return the rule with each name replaced by its position in `arms`. An unknown one raises `PolicyError`."""
        if (own := self.arms) is None:
            return self
        cases = self.cases if self.cases and self.cases[-1][0] == ALWAYS else (*self.cases, (ALWAYS, 0))
        return Rule.of((condition, arms.position(own[arm])) for condition, arm in cases)

    def where(self, arm: int) -> Condition:
        """Return the condition under which it chooses this column."""
        alternatives, earlier_failed = [], list[Condition]()
        for condition, its_arm in (*self.cases, (ALWAYS, 0)):
            if its_arm == arm:
                alternatives.append(joined("and", *earlier_failed, condition))
            earlier_failed.append(negation(condition))
        return joined("or", *alternatives)

    def choose(self, features: pd.DataFrame) -> Ints:
        """Return the column that it chooses on each row, shape [rows]."""
        arms = np.zeros(len(features), dtype=np.int64)
        for condition, arm in reversed(self.cases):
            arms[condition.holds(features)] = arm
        return arms

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        """Return its choices as probabilities of 0 or 1, shape [rows, arms]."""
        return one_hot(self.choose(features), self.n_arms)

    def __str__(self) -> str:
        if self.arms is None and [arm for _, arm in self.cases] in ([], [1]):
            return str(self.cases[0][0]) if self.cases else "never"
        cases, otherwise, arms = self.cases, 0, self.arms or range(self.n_arms)
        if cases and cases[-1][0] == ALWAYS and (len(cases) > 1 or self.arms):
            cases, otherwise = cases[:-1], cases[-1][1]
        return "".join(f"{arms[arm]!r} if {condition} else " for condition, arm in cases) + repr(arms[otherwise])

    def __repr__(self) -> str:
        return f"rule({str(self)!r})"


@dataclass(frozen=True, repr=False)
class RandomRule:
    """A policy that reads no feature, and draws each treatment at a fixed rate. `rule` parses its `str()`.

    If the treatments have names, `arms` has 0 for the control and then those names.
    """

    rates: tuple[float, ...]
    features: tuple[str, ...] = ()
    arms: Arms | None = None

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        """Return the same probabilities on every row, shape [rows, arms]."""
        return np.tile([max(1 - sum(self.rates), 0), *self.rates], (len(features), 1))

    def __str__(self) -> str:
        if self.arms:
            return "random " + json.dumps(dict(zip(self.arms[1:], self.rates, strict=True)), ensure_ascii=False)
        return "random " + "/".join(map(repr, self.rates))

    def __repr__(self) -> str:
        return f"rule({str(self)!r})"


def is_random(text: str) -> bool:
    """Return whether the text of a policy is that of a `RandomRule`."""
    return bool(re.match(r"\s*random\s+[\d.{]", text))


def _parse_random(text: str) -> RandomRule:
    """Parse "random RATE", "random RATE/RATE/..." for several treatments, or "random" and their rates as JSON."""
    given, arms = text.strip().removeprefix("random").strip(), None
    rates = [parse_number(part) for part in given.split("/")]
    with suppress(ValidationError):
        by_name = TypeAdapter(dict[str, float]).validate_json(given)
        rates, arms = list(by_name.values()), Arms([0, *by_name])
    valid = [rate for rate in rates if rate is not None and rate >= 0]
    if len(valid) < len(rates) or not 0 < len(valid) < MAX_ARMS or sum(valid) > 1 + 1e-9:
        raise PolicyError(
            f"The rule {shown(text)} is refused: give a probability for each treatment, adding up to at most 1, "
            'as in: random 0.3, or random 0.2/0.1, or random {"large": 0.2, "medium": 0.1}.'
        )
    return RandomRule(tuple(valid), arms=arms)


def parse_rule(text: str) -> Rule:
    """Parse a rule. Unlike `rule`, this does not treat "logged" specially."""
    cases = parse(text)
    arms = Arms(dict.fromkeys([0, *(arm for _, arm in cases)]))
    return Rule.of(((condition, arms.index(arm) if arms.named else int(arm)) for condition, arm in cases), arms)


def rule(text: str) -> Policy:
    """Make a policy from text. The text is parsed, and never executed. docs/policies.md lists the syntax.

    Args:
        text: One of these:

            - A condition, such as "kind in ['a', 'b'] or 'rm -rf' in command". The policy takes arm 1 where it holds.
            - A choice among arms, such as "2 if size > 9 else 1 if size > 3 else 0".
            - The same by name, such as "'large' if size > 9 else 'small'", or "'large'" alone.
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
    if is_random(text):
        return _parse_random(text)
    return Logged() if text.strip() == "logged" else parse_rule(text)
