"""The cross-fitting setup. A router is trained on the whole log, and again without each fold to measure its gain."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import ope
from ope.arrays import Floats
from ope.errors import LogError, gathered_warnings
from ope.inference.clusters import Clusters
from ope.log.outcomes import Outcome
from ope.models.crossfit import Folds
from ope.models.fit import Fit, fit
from ope.models.shadow import wants_shadow
from ope.policy import Tabulated
from ope.workers import R, T, Workers
from policies.learning.features import fit_encoder, where_forbidden
from policies.learning.holdout import unsplit_groups
from policies.learning.pseudo_outcomes import PseudoOutcomeBuilder, ThresholdRule
from policies.learning.training_set import TrainingSet
from policies.learning.tuning import LEARNING
from policies.routers.encoding import RouterEncoder
from policies.routers.models import ActionMask


@dataclass(frozen=True)
class CrossFitting:
    """A log, with the settings that its training sets and their evaluation share."""

    log: ope.Log
    outcome: Outcome
    features: tuple[str, ...]
    clusters: Clusters
    shadow: bool
    mask: ActionMask

    @classmethod
    def of(
        cls, log: ope.Log, outcome: str | None, features: Iterable[str] | None, cluster: str | None, shadow: str | bool
    ) -> "CrossFitting":
        """Resolve these arguments of `train` against the log."""
        log.require_one_phase()
        if log.regimes is not None and not log.regimes.stochastic_episodes.any():
            raise LogError(
                f"{log.source}: every regime is deterministic, so no single review was randomized and there is nothing "
                "to learn a router from. Choose among whole policies with select, or run a design whose `explore` is "
                "above 0."
            )
        mask = ActionMask(tuple(where_forbidden(log, arm) for arm in range(log.n_arms)))
        target = Outcome.of(log, log.outcome_name(outcome))
        return cls(log, target, log.chosen_features(features), Clusters.of(log, cluster), wants_shadow(shadow), mask)

    def fit(self, outcome: str) -> Fit:
        """Return the nuisance models with which a whole policy is scored. With regimes, they use the mixture."""
        fitted = fit(self.log, outcome, self.features, self.shadow)
        # Pseudo-outcomes depend on the logging policy's later decisions. If an approval changes those, then an
        # approved review is not equivalent to control, and shadow verdicts cannot be used. A regime that reads what an
        # approval changes has already ruled them out.
        if self.log.regimes is None and "propensity" in fitted.shadow.changed_by_approval:
            return fit(self.log, outcome, self.features, False)
        return fitted

    @cached_property
    def _unpooled(self) -> ope.Log:
        """The log with each episode's own regime as its logging policy, for estimating the effect of one review.

        It differs from `Log.within_regimes` in keeping the deterministic regimes' episodes. They have no randomized
        row, but help to predict how hard each task is.
        """
        log = self.log
        if log.regimes is None:
            return log
        return replace(log, regimes=None, propensity=log.regimes.own_probabilities(log.episode_of_row))

    def _fit_unpooled(self, outcome: str) -> Fit:
        """Return the nuisance models of `_unpooled`. They use verdicts only if those pass under the mixture too."""
        whole = self.fit(outcome)
        return whole if self._unpooled is self.log else fit(self._unpooled, outcome, self.features, whole.shadow.used)

    @cached_property
    def encoder(self) -> RouterEncoder:
        """The router's encoder. It omits features that an approval changes, as shadow verdicts assume none."""
        log, fitted = self._unpooled, self.fit(self.outcome.name)
        rows = log.randomized & log.possible[:, 0]
        if fitted.observed[np.unique(log.episode_of_row[rows])].sum() < LEARNING.min_episodes:
            advice = "" if self.log.regimes is None else " Only the episodes of stochastic regimes count."
            raise LogError(
                f"{log.source}: leaves fewer than {LEARNING.min_episodes} randomized episodes with an outcome to train "
                f"on. Log more episodes.{advice}"
            )
        changed = fitted.shadow.changed_by_approval - {"step"}
        return fit_encoder(log.rows.loc[rows, [name for name in (*self.features, "step") if name not in changed]])

    @cached_property
    def folds(self) -> Folds:
        """The fold of each episode. Blocks are kept whole, and so are clusters unless there are very few."""
        groups = unsplit_groups(self.log, self.clusters)
        if len(np.unique(groups)) < LEARNING.min_clusters:
            groups = self.log.block_of_episode
        if not groups.any():
            raise LogError(f"{self.log.source}: is a single block, so no part of it can test a router. Log more.")
        return Folds.assign(LEARNING.folds, groups)

    def training_sets(
        self, outcome: Outcome, thresholds: ThresholdRule, iterations: int, with_folds: bool
    ) -> list[TrainingSet]:
        """Return the whole log's training set and then, if `with_folds` is set, one without each fold."""
        encoder, like_control = self.encoder, self.fit(outcome.name).shadow.like_control
        builder = PseudoOutcomeBuilder(
            self.log, self._fit_unpooled(outcome.name), like_control, outcome.sign, encoder, self.mask
        )
        parts = [np.ones(self.log.n_episodes, dtype=bool)]
        parts += [self.folds.of_unit != fold for fold in range(self.folds.count)] if with_folds else []
        return in_parallel(lambda episodes: builder.training_set(episodes, thresholds, iterations), parts)

    def evaluate_out_of_fold(self, routers: Mapping[str, list[Floats]], outcomes: Sequence[str] = ()) -> ope.Evaluation:
        """Evaluate routers so that each episode is decided by the version that was trained without it.

        Args:
            routers: For each name, the probabilities from each fold's version, of shape [eligible rows, arms].
            outcomes: Further outcomes to estimate, after the main one.
        """
        folds = self.folds.take(self.log.episode_of_row[self.log.eligible])
        combined = {
            name: Tabulated(folds.out_of_fold(by_fold, lambda table, rows: table[rows]), self.encoder.names)
            for name, by_fold in routers.items()
        }
        with gathered_warnings(pass_on=False):  # Callers warn only about the rows that they report.
            return self.evaluate(self.log, combined, outcomes)

    def evaluate(self, log: ope.Log, routers: Mapping[str, ope.Policy], outcomes: Sequence[str] = ()) -> ope.Evaluation:
        """Evaluate routers against the policy that makes only the mandatory reviews."""
        return ope.evaluate(
            log,
            routers,
            baseline=self.mask.baseline,
            cluster=self.clusters.by,
            shadow=self.shadow,
            features=self.features,
            outcomes=[self.outcome.name, *outcomes],
        )


def double_variance(cross_fitted: ope.Estimate) -> ope.Estimate:
    """Allow for dependence between folds: each trains the others' routers, which can double the variance."""
    return replace(cross_fitted, se=math.sqrt(2) * cross_fitted.se)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `work` to each item in threads. BLAS is held to one thread, so the number of cores cannot change a sum."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        return list(Workers().map(work, items))
