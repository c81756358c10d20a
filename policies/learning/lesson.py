"""The interface between the log and a learner."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import pandas as pd

from ope.arrays import Bools, Floats, Ints
from policies.routers.models import Model, Support
from policies.routers.schema import Schema


@dataclass(frozen=True)
class Lesson:
    """A row per eligible decision of the log, in episode order. A row of weight 0 must teach nothing."""

    features: pd.DataFrame
    schema: Schema
    inputs: Floats  # the features as numbers and indicators
    support: Support
    allowed: Bools  # [row, arm]
    episode: Ints
    fold: Ints  # of whole episodes, for a learner's own validation
    weight: Floats
    scores: Floats  # [row, treatment]: doubly robust gains over control, before the arm's own cost
    smoothed: Floats  # the same, with most of the noise modelled away

    def plus(self, other: "Lesson", factor: float) -> "Lesson":
        scores, smoothed = self.scores + factor * other.scores, self.smoothed + factor * other.smoothed
        return replace(self, scores=scores, smoothed=smoothed)


class Learned(Protocol):
    """A router for every price. `charges` are what each treatment must gain to be worth taking."""

    def arms(self, charges: Floats) -> Ints:
        """On the lesson's rows."""
        ...

    def model(self, charges: Floats, lower_charges: Floats, share: float) -> Model:
        """It decides by `lower_charges` with chance `share`, so that it can meet a budget between the two."""
        ...


Learner = Callable[[Lesson], Learned]
