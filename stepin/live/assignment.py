"""The logging policy of a live trial, and the random draw of an arm."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Real
from typing import Any

import pandas as pd

from ope.arms import Arms
from ope.errors import InputError, PolicyError, shown
from ope.policy import Logged, Policy, arm_names, checked_probabilities, remembers
from policies.routers.router import Router, as_rule
from policies.rules.rule import Rule
from stepin.live.calls import Features

PerArm = float | Sequence[float] | Mapping[Any, float]
Propensity = PerArm | Callable[[Features], PerArm] | Policy


@dataclass(frozen=True)
class LoggingPolicy:
    """Turns a trial's `propensity`, `router` or plan into each arm's probability, which is at least its `floor`."""

    source: Propensity
    arms: Arms
    floor: float | list[float] = 0.0  # one for all the arms, or one for each

    @classmethod
    def of(cls, source: Propensity, arms: Arms, floor: PerArm = 0.0) -> "LoggingPolicy":
        """Check all that can be checked before the first call."""
        floors = [float(floor)] * len(arms) if isinstance(floor, Real) else _listed(floor, arms)
        if len(floors) != len(arms) or not (min(floors) >= 0 and sum(floors) <= 1 + 1e-9):
            raise InputError(
                f"floor is {shown(floor)}, but with {len(arms)} arms must be from 0 to {1 / len(arms):.3g}. Or give "
                "one for each arm, control first, adding up to at most 1."
            )
        policy = cls(source, arms, floor if isinstance(floor, (int, float)) else floors)
        if isinstance(source, Policy):
            check_fits(source, arms)
        elif not callable(source):
            policy._per_arm(source)
        return policy

    @property
    def is_constant(self) -> bool:
        return not (callable(self.source) or hasattr(self.source, "probabilities"))

    def propensities(self, features: Features, earlier: Callable[[], list[Features]]) -> list[float]:
        """Return each arm's probability at one decision, control first.

        `earlier` loads the features of the episode's eligible decisions so far. Only a policy with memory calls it.
        """
        source: Any = self.source
        if not hasattr(source, "probabilities"):
            per_arm = self._per_arm(source(features) if callable(source) else source)
        else:
            rows = (
                pd.DataFrame([*earlier(), features]).assign(episode=0) if remembers(source) else _row(features, source)
            )
            per_arm = checked_probabilities(source, rows, self.arms)[-1].tolist()
        floors = self.floor if isinstance(self.floor, list) else [self.floor] * len(self.arms)
        explored = math.fsum(floors)
        mixed = [max(floor + each * (1 - explored), 0.0) for each, floor in zip(per_arm, floors, strict=True)]
        # If only one arm is possible, rounding must not make it look randomized.
        return [1.0 * (each > 0) for each in mixed] if mixed.count(0.0) == len(mixed) - 1 else mixed

    def _per_arm(self, given: Any) -> list[float]:
        """Return checked probabilities for every arm. A single number is shared equally among the treatments."""
        treatments = len(self.arms) - 1
        if isinstance(given, Real):
            per_arm = [1 - float(given)] + [float(given) / treatments] * treatments
        else:
            per_arm = _listed(given, self.arms)
        if len(per_arm) != len(self.arms) or not (min(per_arm) >= 0 and math.isclose(sum(per_arm), 1, abs_tol=1e-6)):
            raise InputError(
                f"propensity is {shown(given)}. Give the probability of a review, from 0 to 1, or {len(self.arms)} "
                "probabilities that add up to 1, with control first."
            )
        total = sum(per_arm)
        return [each / total for each in per_arm]


def _listed(given: Any, arms: Arms) -> list[float]:
    """Return a list or a dict by arm as a list, control first, or [] if it is neither. An arm left out gets 0."""
    if isinstance(given, Mapping):
        try:
            by_position = {arms.position(arm): value for arm, value in given.items()}
        except PolicyError as cause:
            raise InputError(f"In {shown(given)}, {cause}") from None
        given = [by_position.get(position, 0.0) for position in range(len(arms))]
    try:
        return list(map(float, given))
    except (TypeError, ValueError):
        return []


def check_fits(policy: Policy, arms: Arms) -> None:
    """Raise `PolicyError` now if the policy would later choose an arm that the trial lacks."""
    rule, names = as_rule(policy), arm_names(policy, arms)
    is_positional = names is None and not isinstance(policy, Logged) and rule != Rule(())
    if is_positional and list(arms[1:]) != sorted(arms[1:]):
        raise PolicyError(
            f"The policy {shown(policy)} numbers its arms, and this trial's log will have them in sorted order, so the "
            "numbers would mean other arms there. Name the arms in the policy, or list the treatments in sorted order."
        )
    try:
        if isinstance(policy, Logged):
            policy.probabilities(pd.DataFrame())
        for name in names if names and not rule else ():
            arms.position(name)
        if rule:
            arms.position(rule.numbered(arms).n_arms - 1)
    except PolicyError as cause:
        fix = "Give the trial a reviewer for each treatment, and any names with arms=[...]."
        raise PolicyError(f"The policy {shown(policy)} does not fit this trial: {cause} {fix}") from None


def _row(features: Features, policy: Policy) -> pd.DataFrame:
    """Return the features as a table of one row, skipping pandas' slow type inference where the policy allows it."""
    if isinstance(policy, Router) and policy.learner != "tree":  # These routers read a row cell by cell.
        return pd.DataFrame([list(features.values())], columns=pd.Index(features, dtype=object), dtype=object)
    return pd.DataFrame([features])


def uniform(*key: object) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the key, so that every process gets the same one."""
    return (int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8]) >> 11) / 2**53


def arm_drawn(propensities: Sequence[float], draw: float) -> int:
    """Return the arm that a uniform draw selects. Rounding can never select an arm whose probability is 0."""
    last = max(arm for arm, propensity in enumerate(propensities) if propensity > 0)
    return next((arm for arm, total in enumerate(accumulate(propensities)) if draw < total), last)
