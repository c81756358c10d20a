"""The models inside a router, which turn features into the probabilities of the arms."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.errors import PolicyError
from policies.routers.encoding import RouterEncoder
from policies.routers.regressors import Regressor
from policies.rules.conditions import NEVER, Condition, features_of, joined, negation
from policies.rules.rule import Rule


def best_arms(gains: Floats, allowed: Bools) -> Ints:
    """Return the allowed arm with the greatest gain over control, shape [rows].

    `gains` has shape [rows, treatments], and `allowed` has shape [rows, arms]. Where control is not allowed, the log
    cannot rank the treatments against it, so the first allowed arm is taken.
    """
    by_arm = np.where(allowed, np.concatenate([np.zeros((len(gains), 1)), gains], axis=1), -np.inf)
    return np.where(allowed[:, 0], by_arm.argmax(axis=1), allowed.argmax(axis=1))


def mix_arms(arms: Ints, others: Ints, share: float, n_arms: int) -> Floats:
    """Return the probabilities of taking `others` with probability `share` and otherwise `arms`, shape [rows, arms]."""
    one_hot = np.eye(n_arms)
    chosen = one_hot.take(arms, axis=0)
    return chosen + share * (one_hot[others] - chosen) if share else chosen


@dataclass(frozen=True)
class ActionMask:
    """Keeps a router from taking an arm where its propensity was 0, since the log says nothing about it there."""

    forbidden: tuple[Condition, ...]  # one condition for each arm, control first

    @property
    def features(self) -> set[str]:
        """The features that the mask reads."""
        return {name for condition in self.forbidden for name in features_of(condition)}

    def allowed(self, frame: pd.DataFrame) -> Bools:
        """Return whether each arm may be taken, shape [rows, arms]."""
        return ~np.column_stack([condition.holds(frame) for condition in self.forbidden])

    def restrict(self, wanted: list[Condition]) -> Rule:
        """Return the rule that takes each treatment where it is both `wanted` and allowed.

        Where control is forbidden, a review is mandatory, and the rule takes the first allowed treatment.
        """
        mandatory, cases = self.forbidden[0], []
        for arm, (condition, forbidden) in enumerate(zip(wanted, self.forbidden[1:], strict=True), start=1):
            forced = mandatory if arm == len(wanted) else joined("and", mandatory, negation(forbidden))
            cases.append((joined("or", forced, joined("and", negation(forbidden), condition)), arm))
        return Rule.of(cases)

    @property
    def baseline(self) -> Rule:
        """The rule that makes only the mandatory reviews."""
        return self.restrict([NEVER] * (len(self.forbidden) - 1))


@dataclass(frozen=True)
class TreeModel:
    """Follows `rule`. To meet a budget exactly, each decision follows `generous` instead with probability `share`."""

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
        n_arms = max(self.rule.n_arms, self.generous.n_arms)
        return mix_arms(self.rule.arms(features), self.generous.arms(features), self.share, n_arms)


@dataclass(frozen=True)
class RegressionModel:
    """Takes the treatment whose predicted gain is furthest above its cost threshold, or control if none is above.

    To meet a budget exactly, each decision uses `lower_thresholds` instead with probability `share`.
    """

    regressor: Regressor
    encoder: RouterEncoder
    mask: ActionMask
    thresholds: tuple[float, ...]
    lower_thresholds: tuple[float, ...]
    share: float
    watched: tuple[str, ...] = ()  # an unfamiliar value in one of these features makes the router keep the baseline

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(sorted({*self.encoder.names, *self.mask.features}))

    @property
    def remembers(self) -> bool:
        return self.regressor.remembers

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        if not len(features):
            return np.zeros((0, len(self.thresholds) + 1))
        values, allowed = self.encoder.values(features), self.mask.allowed(features)
        gains = self.regressor.gains(self.encoder.expand(values), self._episodes(features))
        gains[self.encoder.unfamiliar(values, self.watched)] = -np.inf
        arms = best_arms(gains - self.thresholds, allowed)
        generous = best_arms(gains - self.lower_thresholds, allowed) if self.share else arms
        return mix_arms(arms, generous, self.share, allowed.shape[1])

    def _episodes(self, features: pd.DataFrame) -> Ints:
        """Return each row's episode number, shape [rows]. A model with no memory treats every row as an episode."""
        if not self.remembers:
            return np.arange(len(features))
        if "episode" not in features:
            raise PolicyError(
                "a recurrent router reads each episode's history. Give it an `episode` column, and every eligible "
                "decision so far, in order."
            )
        return pd.factorize(features["episode"], use_na_sentinel=False)[0]


Model = TreeModel | RegressionModel
