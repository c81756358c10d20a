"""The interface of a learner: what it is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import pandas as pd

from ope.arms import Arms
from ope.arrays import Bools, Floats, Ints
from ope.text.columns import WideColumns
from policies.learning.boosting import Cells
from policies.routers.encoding import RouterEncoder
from policies.routers.models import ActionMask, Model


@dataclass(frozen=True)
class TrainingSet:
    """One row for each eligible decision of the log, in episode order.

    Scores are signed so that higher is always better. A learner must ignore the rows of weight 0, which include the
    held-out fold.
    """

    features: pd.DataFrame
    wide: WideColumns  # which of the features are text, and their terms
    encoder: RouterEncoder
    inputs: Floats  # [rows, columns]: the encoded features
    cells: Cells  # the same, rounded for boosting
    arms: Arms
    mask: ActionMask
    allowed: Bools  # [rows, arms]
    episode: Ints
    fold: Ints  # folds of whole episodes, for a learner's own validation
    weight: Floats
    informative: Bools  # the rows on which a treatment could have made a difference; with verdicts, the objections
    scores: Floats  # [rows, treatments]: doubly robust estimates of the gain over control, before the arm's mean cost
    smoothed: Floats  # [rows, treatments]: a regression's fit to those scores, which has far less noise

    def plus(self, other: "TrainingSet", factor: float) -> "TrainingSet":
        """Return a copy with `factor` times the scores of another outcome added."""
        scores, smoothed = self.scores + factor * other.scores, self.smoothed + factor * other.smoothed
        return replace(self, scores=scores, smoothed=smoothed)

    def less(self, charges: Floats | float) -> "TrainingSet":
        """Return a copy with charges of shape [rows, treatments] taken off its scores."""
        if isinstance(charges, (int, float)):
            return self
        return replace(self, scores=self.scores - charges, smoothed=self.smoothed - charges)


class FittedLearner(Protocol):
    """Gives a router for any cost thresholds, without being fitted again.

    `thresholds` has shape [treatments]. A treatment is worth taking where its gain exceeds its threshold.
    """

    def arms(self, thresholds: Floats) -> Ints:
        """Return the arm that it chooses on each row of its training set, shape [rows]."""

    def model(self, thresholds: Floats, lower_thresholds: Floats, share: float) -> Model:
        """Return a model that uses `lower_thresholds` with probability `share`, and otherwise `thresholds`."""


Learner = Callable[[TrainingSet], FittedLearner]
