"""The learners, by name."""

from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module

import numpy as np

from ope.arrays import Floats, Ints
from ope.errors import InputError, choices, needing, shown
from policies.learning.boosting import boosted
from policies.learning.lesson import Learned, Learner, Lesson
from policies.learning.tree import MOST_SPLITS, TreeSearch
from policies.routers.models import Priced, best_arms
from policies.routers.regressors import Boosters, Regressor

NAMES = ("tree", "lightgbm", "torch", "recurrent")


def learner_named(name: str, depth: int, seed: int) -> Learner:
    if name not in NAMES:
        raise InputError(f"There is no learner {shown(name)}. {choices(str(name), NAMES)}")
    if depth not in MOST_SPLITS:
        raise InputError(f"depth is {depth}, but must be 1, 2 or 3.")
    if name in ("tree", "lightgbm"):
        return partial(TreeSearch, depth=int(depth)) if name == "tree" else _lightgbm
    with needing("torch"):
        import_module("torch")
    from policies.learning.networks import trained

    return lambda lesson: _Regressed(trained(lesson, name == "recurrent", seed), lesson)


def _lightgbm(lesson: Lesson) -> Learned:
    unit = float(lesson.smoothed[lesson.weight > 0].std()) or 1.0
    rounds = int(np.clip(np.sqrt(np.count_nonzero(lesson.weight)) / 3, 30, 150))
    boosters = (boosted(lesson.inputs, gains / unit, lesson.weight, rounds) for gains in lesson.smoothed.T)
    return _Regressed(Boosters(tuple(booster.model_to_string() for booster in boosters), unit), lesson)


@dataclass(frozen=True)
class _Regressed:
    regressor: Regressor
    lesson: Lesson

    @cached_property
    def _gains(self) -> Floats:
        return self.regressor.gains(self.lesson.inputs, self.lesson.episode)

    def arms(self, charges: Floats) -> Ints:
        return best_arms(self._gains - charges, self.lesson.allowed)

    def model(self, charges: Floats, lower_charges: Floats, share: float) -> Priced:
        prices = tuple(charges.tolist()), tuple(lower_charges.tolist())
        return Priced(self.regressor, self.lesson.schema, self.lesson.support, *prices, share)
