"""The logging policy of a live trial, and the random draw of an arm."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Real
from typing import Any

import pandas as pd

from ope.errors import InputError, shown
from ope.policy import Policy, checked_probabilities, remembers
from policies.routers.router import Router
from stepin.live.calls import Features

Propensity = float | Sequence[float] | Callable[[Features], float | Sequence[float]] | Policy


@dataclass(frozen=True)
class LoggingPolicy:
    """Turns a trial's `propensity`, `router` or plan into each arm's probability, which is at least `floor`."""

    source: Propensity
    arms: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.floor <= 1 / self.arms:
            raise InputError(f"floor is {self.floor}, but with {self.arms} arms must be from 0 to {1 / self.arms:.3g}.")
        if not (callable(self.source) or hasattr(self.source, "probabilities")):
            self._per_arm(self.source)  # A fixed propensity can be checked before the first call.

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
        return [each + self.floor * (1 - self.arms * each) for each in per_arm]

    def _per_arm(self, given: Any) -> list[float]:
        """Return checked probabilities for every arm. A single number is shared equally among the treatments."""
        treatments = self.arms - 1
        try:
            if isinstance(given, Real):
                per_arm = [1 - float(given)] + [float(given) / treatments] * treatments
            else:
                per_arm = list(map(float, given))
        except (TypeError, ValueError):
            per_arm = []
        if len(per_arm) != self.arms or not (min(per_arm) >= 0 and math.isclose(sum(per_arm), 1, abs_tol=1e-6)):
            raise InputError(
                f"propensity is {shown(given)}. Give the probability of a review, from 0 to 1, or {self.arms} "
                "probabilities that add up to 1, with control first."
            )
        return [each / sum(per_arm) for each in per_arm]


def _row(features: Features, policy: Policy) -> pd.DataFrame:
    """Return the features as a table of one row, skipping pandas' slow type inference where the policy allows it."""
    if isinstance(policy, Router) and policy.learner != "tree":  # These routers read a row cell by cell.
        return pd.DataFrame([list(features.values())], columns=pd.Index(features, dtype=object), dtype=object)
    return pd.DataFrame([features])


def uniform(*key: object) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the key, so that every process gets the same one."""
    return (int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8]) >> 11) / 2**53


def arm_drawn(propensities: list[float], draw: float) -> int:
    """Return the arm that a uniform draw selects. Rounding can never select an arm whose probability is 0."""
    last = max(arm for arm, propensity in enumerate(propensities) if propensity > 0)
    return next((arm for arm, total in enumerate(accumulate(propensities)) if draw < total), last)
