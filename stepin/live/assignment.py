"""The chances of the arms at a decision, and its coin."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Real
from typing import Any

import pandas as pd

from ope.errors import InputError, shown
from ope.policy import Policy, checked_probabilities, remembers
from policies.routers.router import Router

Features = Mapping[str, Any]
Propensity = float | Sequence[float] | Callable[[Features], float | Sequence[float]] | Policy


@dataclass(frozen=True)
class Odds:
    source: Propensity
    arms: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.floor <= 1 / self.arms:
            raise InputError(f"floor is {self.floor}, but with {self.arms} arms must be from 0 to {1 / self.arms:.3g}.")
        if not (callable(self.source) or hasattr(self.source, "probabilities")):
            self.chances({}, list)

    def chances(self, features: Features, earlier: Callable[[], list[Features]]) -> list[float]:
        """`earlier` gives the episode's eligible decisions so far."""
        source: Any = self.source
        if hasattr(source, "probabilities"):
            rows = (
                pd.DataFrame([*earlier(), features]).assign(episode=0) if remembers(source) else _row(features, source)
            )
            chances = checked_probabilities(source, rows, self.arms)[-1].tolist()
        else:
            chances = self._spread(source(features) if callable(source) else source)
        return [chance + self.floor * (1 - self.arms * chance) for chance in chances]

    def _spread(self, given: Any) -> list[float]:
        try:
            chance = float(given) if isinstance(given, Real) else None
            chances = (
                list(map(float, given))
                if chance is None
                else [1 - chance, *[chance / (self.arms - 1)] * (self.arms - 1)]
            )
        except (TypeError, ValueError):
            chances = []
        if len(chances) != self.arms or not (min(chances) >= 0 and math.isclose(sum(chances), 1, abs_tol=1e-6)):
            raise InputError(
                f"propensity is {shown(given)}. Give the chance of a review, from 0 to 1, or {self.arms} chances that "
                "add up to 1, control's first."
            )
        return [chance / sum(chances) for chance in chances]


def _row(features: Features, policy: Policy) -> pd.DataFrame:
    """Our regressions read a row cell by cell, so pandas need not spend time on finding its types."""
    if isinstance(policy, Router) and policy.learner != "tree":
        return pd.DataFrame([list(features.values())], columns=pd.Index(features, dtype=object), dtype=object)
    return pd.DataFrame([features])


def uniform(*key: object) -> float:
    """A number from 0 to below 1 that depends on the key alone, and so on no process's own state."""
    return (int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8]) >> 11) / 2**53


def drawn(chances: list[float], draw: float) -> int:
    last = max(arm for arm, chance in enumerate(chances) if chance > 0)
    return next((arm for arm, total in enumerate(accumulate(chances)) if draw < total), last)
