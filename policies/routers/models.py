"""How a router turns features into chances of arms."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.errors import PolicyError
from policies.routers.regressors import Regressor
from policies.routers.schema import Schema
from policies.rules.conditions import Condition, features_of, joined, negation
from policies.rules.rule import Rule


def best_arms(gains: Floats, allowed: Bools) -> Ints:
    """From [row, treatment] gains over control. Where control is barred, the log cannot rank the rest."""
    by_arm = np.where(allowed, np.column_stack([np.zeros(len(gains)), gains]), -np.inf)
    return np.where(allowed[:, 0], by_arm.argmax(axis=1), allowed.argmax(axis=1))


@dataclass(frozen=True)
class Support:
    """Where the log gave each arm no chance, and so says nothing of it."""

    barred: tuple[Condition, ...]

    @property
    def features(self) -> set[str]:
        return {name for condition in self.barred for name in features_of(condition)}

    def allowed(self, frame: pd.DataFrame) -> Bools:
        return ~np.column_stack([condition.holds(frame) for condition in self.barred])

    def confined(self, treats: list[Condition]) -> Rule:
        """From where each treatment is wanted. A mandatory review takes the first arm that the log allows."""
        mandatory, last = self.barred[0], len(treats)
        cases = []
        for arm, (wanted, barred) in enumerate(zip(treats, self.barred[1:], strict=True), start=1):
            forced = mandatory if arm == last else joined("and", mandatory, negation(barred))
            cases.append((joined("or", forced, joined("and", negation(barred), wanted)), arm))
        return Rule.of(cases)

    @property
    def baseline(self) -> Rule:
        """No review that the log leaves a choice about."""
        return self.confined([joined("or")] * (len(self.barred) - 1))


@dataclass(frozen=True)
class Trees:
    """One rule. To meet a budget, each decision follows a more generous one with chance `share`."""

    rule: Rule
    generous: Rule
    share: float

    remembers = False

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(sorted({*self.rule.features, *(self.generous.features if self.share else ())}))

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        if not self.share:
            return self.rule.probabilities(features)
        arms = max(self.rule.n_arms, self.generous.n_arms)
        return mixed(self.rule.arms(features), self.generous.arms(features), self.share, arms)


@dataclass(frozen=True)
class Priced:
    """Takes the arm whose predicted gain is furthest above its charge; with chance `share`, its lower charge."""

    regressor: Regressor
    schema: Schema
    support: Support
    charges: tuple[float, ...]
    lower_charges: tuple[float, ...]
    share: float
    watched: tuple[str, ...] = ()  # a kind of value that the log lacked, in one of these, keeps the baseline

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(sorted({*self.schema.names, *self.support.features}))

    @property
    def remembers(self) -> bool:
        return self.regressor.remembers

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        if not len(features):
            return np.zeros((0, len(self.charges) + 1))
        values, allowed = self.schema.values(features), self.support.allowed(features)
        gains = self.regressor.gains(self.schema.inputs(values), self._episodes(features))
        gains[self.schema.unfamiliar(values, self.watched)] = -np.inf
        arms = best_arms(gains - self.charges, allowed)
        generous = best_arms(gains - self.lower_charges, allowed) if self.share else arms
        return mixed(arms, generous, self.share, allowed.shape[1])

    def _episodes(self, features: pd.DataFrame) -> Ints:
        if not self.remembers:
            return np.arange(len(features))
        if "episode" not in features:
            raise PolicyError(
                "a recurrent router reads each episode's history. Give it an `episode` column, and every eligible "
                "decision so far, in order."
            )
        return pd.factorize(features["episode"], use_na_sentinel=False)[0]


Model = Trees | Priced


def mixed(arms: Ints, others: Ints, share: float, n_arms: int) -> Floats:
    certain = np.eye(n_arms)
    return certain[arms] + share * (certain[others] - certain[arms])
