"""What `evaluate` was asked, apart from the log."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ope.policy import Policy


@dataclass(frozen=True)
class Question:
    policies: Mapping[str, Policy]
    baseline: Policy
    estimator: str
    cluster: str | None
    shadow: bool
    features: Iterable[str] | None
    outcomes: Iterable[str] | None
    model: Any
    basis: str | None
    bounds: str | None
    outcome_range: tuple[float, float] | None
    lower_is_better: Iterable[str]
