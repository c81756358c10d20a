"""One log, set up for learning: on all of it, and without each fold, so that the result can be judged fairly."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd

import ope
from ope.arrays import Bools, Floats, Ints
from ope.errors import LogError, gathered_warnings
from ope.inference.clusters import Clusters
from ope.models.fit import Fit, fit
from ope.models.outcome_model import assign_folds
from ope.models.shadow import wants_shadow
from ope.support import describe_rows
from ope.workers import in_threads
from policies.learning.lesson import Lesson
from policies.learning.teacher import Charge, Teacher
from policies.routers.models import Support
from policies.routers.schema import Schema
from policies.rules.branching import fitted_to
from policies.rules.conditions import Condition, Constant
from policies.rules.parsing import parse_condition

FOLDS = 3
_LEAST_EPISODES, _LEAST_TASKS, _MOST_LEAVES = 40, 9, 12

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Course:
    log: ope.Log
    outcome: str
    features: tuple[str, ...]
    clusters: Clusters
    shadow: bool
    support: Support

    @classmethod
    def of(
        cls, log: ope.Log, outcome: str | None, features: Iterable[str] | None, cluster: str | None, shadow: str | bool
    ) -> "Course":
        log.require_one_phase()
        support = Support(tuple(_barred(log, arm) for arm in range(log.n_arms)))
        clusters = Clusters.of(log, cluster)
        return cls(
            log, log.outcome_name(outcome), log.chosen_features(features), clusters, wants_shadow(shadow), support
        )

    def fit(self, outcome: str) -> Fit:
        fitted = fit(self.log, outcome, self.features, self.shadow)
        # Scores look ahead through the coin, which an approval must not move.
        return (
            fit(self.log, outcome, self.features, False)
            if "propensity" in fitted.shadow.changed_by_approval
            else fitted
        )

    @cached_property
    def schema(self) -> Schema:
        """Shadow scores assume that an approval changes nothing, so the router must not read what one changes."""
        rows = self.log.randomized & (self.log.propensity[:, 0] != 0)
        if self.fit(self.outcome).observed[np.unique(self.log.episode_of_row[rows])].sum() < _LEAST_EPISODES:
            raise LogError(
                f"{self.log.source}: leaves fewer than {_LEAST_EPISODES} randomized episodes with an outcome to train "
                "on. Log more episodes."
            )
        changed = self.fit(self.outcome).shadow.changed_by_approval - {"step"}
        return Schema.of(self.log.rows.loc[rows, [name for name in (*self.features, "step") if name not in changed]])

    @cached_property
    def _fold(self) -> Ints:
        unit = self.clusters.of_episode if self.clusters.count >= _LEAST_TASKS else np.arange(self.log.n_episodes)
        return assign_folds(np.zeros(unit.max() + 1, dtype=np.int64), FOLDS)[unit]

    def lessons(self, outcome: str, charge: Charge, iterations: int, folds: bool) -> list[Lesson]:
        """From the whole log and then, if asked, without each fold."""
        teacher = Teacher(self.log, self.fit(outcome), self.schema, self.support)
        parts: list[Bools] = [self._fold != left_out for left_out in range(-1, FOLDS * folds)]
        return side_by_side(lambda episodes: teacher.lesson(episodes, charge, iterations), parts)

    def cross_fitted(self, chances: Mapping[str, Sequence[Floats]], outcomes: Sequence[str] = ()) -> ope.Evaluation:
        """Each episode is decided by the router that never saw it. `chances` are each fold's, on the eligible rows."""
        fold = self._fold[self.log.episode_of_row[self.log.eligible]]
        decided = {
            name: _Decided(np.array(each)[fold, np.arange(len(fold))], self.schema.names)
            for name, each in chances.items()
        }
        with gathered_warnings(pass_on=False):  # each doubt is in its row's note
            return self.evaluate(self.log, decided, outcomes)

    def evaluate(self, log: ope.Log, routers: Mapping[str, ope.Policy], outcomes: Sequence[str] = ()) -> ope.Evaluation:
        return ope.evaluate(
            log,
            routers,
            baseline=self.support.baseline,
            cluster=self.clusters.by,
            shadow=self.shadow,
            features=self.features,
            outcomes=[self.outcome, *outcomes],
        )


def widened(cross_fitted: ope.Estimate) -> ope.Estimate:
    """Each fold trains the others' routers. If those follow the noise, that can double the variance."""
    return replace(cross_fitted, se=math.sqrt(2) * cross_fitted.se)


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):  # so the number of cores cannot change a sum
        return list(in_threads(work, items))


@dataclass(frozen=True)
class _Decided:
    chances: Floats
    features: tuple[str, ...]

    def probabilities(self, features: pd.DataFrame, /) -> Floats:
        return self.chances


def _barred(log: ope.Log, arm: int) -> Condition:
    rows = log.eligible & (log.propensity[:, arm] == 0)
    if not rows.any() or rows.sum() == log.eligible.sum():
        return Constant(bool(rows.any()))
    text, exact = describe_rows(log, rows)
    if text is not None and exact:
        return parse_condition(text)
    frame = log.eligible_covariates
    condition = fitted_to(frame, 1 * rows[log.eligible], _MOST_LEAVES)(1)
    if (condition.holds(frame) != rows[log.eligible]).any():
        raise LogError(
            f"{log.source}: arm {arm} has no chance on {rows.sum():,} eligible rows that no short rule singles out, so "
            "a router cannot keep to that. Add a feature that marks them, or make them ineligible."
        )
    return condition
