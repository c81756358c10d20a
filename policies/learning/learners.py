"""The four learners, by name."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ope.arrays import Floats, Ints
from ope.errors import InputError, choices, needing, shown
from policies.learning.boosting import boost
from policies.learning.training_set import FittedLearner, Learner, TrainingSet
from policies.learning.tree import TreeSearch
from policies.learning.tuning import LEARNING
from policies.routers.models import Boosters, Network, RegressionModel, best_arms

NAMES = ("tree", "lightgbm", "torch", "recurrent")


def learner_named(name: str, depth: int, seed: int) -> Learner:
    """Return the learner, or raise `InputError` for a bad name or depth. Only the two networks import torch."""
    if name not in NAMES:
        raise InputError(f"There is no learner {shown(name)}. {choices(str(name), NAMES)}")
    if depth not in (1, 2, 3):
        raise InputError(f"depth is {depth}, but must be 1, 2 or 3.")
    if name in ("tree", "lightgbm"):
        return partial(TreeSearch, depth=int(depth)) if name == "tree" else _fit_lightgbm
    with needing("torch"):
        import torch  # noqa: F401  # so that a missing extra is reported even if `networks` was imported earlier

        from policies.learning.networks import train_network

    return lambda data: _FittedRegression(train_network(data, name == "recurrent", seed), data)


def _fit_lightgbm(data: TrainingSet) -> FittedLearner:
    unit = float(data.smoothed[data.weight > 0].std()) or 1.0
    rounds = int(np.clip(np.sqrt(np.count_nonzero(data.weight)) / 3, *LEARNING.router_rounds))
    texts = tuple(boost(data.inputs, gains / unit, data.weight, rounds).to_text() for gains in data.smoothed.T)
    return _FittedRegression(Boosters(texts, unit), data)


@dataclass(frozen=True)
class _FittedRegression:
    """The `FittedLearner` of any learner that predicts each treatment's gain."""

    regressor: Boosters | Network
    data: TrainingSet

    @cached_property
    def _gains(self) -> Floats:
        return self.regressor.gains(self.data.inputs, self.data.episode)

    def arms(self, thresholds: Floats) -> Ints:
        return best_arms(self._gains - thresholds, self.data.allowed)

    def model(self, thresholds: Floats, lower_thresholds: Floats, share: float) -> RegressionModel:
        upper, lower = tuple(thresholds.tolist()), tuple(lower_thresholds.tolist())
        return RegressionModel(self.regressor, self.data.encoder, self.data.mask, upper, lower, share)
