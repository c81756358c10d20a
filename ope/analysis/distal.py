"""Effects of one review on the episode's final outcome: the local and once estimands."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ope.analysis.terms import Terms
from ope.arrays import Bools, Floats
from ope.errors import LogError, warn
from ope.estimators.excursions import aipw_scores, projection_scores
from ope.estimators.weighting import dr_from_each_row
from ope.fitting.fit import Fit, fit
from ope.fitting.shadow import Shadow
from ope.fitting.trajectories import Trajectories
from ope.inference import Clusters, Estimate
from ope.log.model import Log


def row_scores(data: Trajectories, estimand: str, arm: int) -> Floats:
    """Per row, an out-of-fold doubly robust score for the effect of `arm` there."""
    if estimand == "local":
        return aipw_scores(data, data.reward_to_go(), arm)
    never = np.tile(np.eye(data.logged.shape[1])[0], (len(data.arm), 1))
    later = np.roll(dr_from_each_row(data, never), -1)
    later[data.offsets[1:] - 1] = 0
    return aipw_scores(data, data.reward + later, arm)


@dataclass(frozen=True)
class Distal:
    log: Log
    estimand: str
    outcome: str
    features: tuple[str, ...]
    fit: Fit

    @classmethod
    def of(
        cls, log: Log, estimand: str, outcome: str, features: tuple[str, ...], shadow: bool, model: Any = None
    ) -> "Distal":
        if estimand == "once" and (log.propensity[:, 0] == 0).any():
            raise LogError(
                f"{log.source}: has mandatory reviews, so it cannot say what follows from never reviewing again. "
                "Use --estimand local, or mark those rows ineligible."
            )
        fitted = fit(log, outcome, features, shadow, model)
        if estimand == "local" and "propensity" in fitted.shadow.changed_by_approval:
            warn(f"{log.source}: an approval changes later propensities, so local effects do not use shadow verdicts.")
            fitted = fit(log, outcome, features, False, model)
        return cls(log, estimand, outcome, features, fitted)

    @property
    def observed(self) -> Bools:
        return self.fit.observed[self.log.episode_of_row]

    def scores(self, arm: int) -> Floats:
        return row_scores(self.fit.trajectories, self.estimand, arm)

    def estimate(self, arm: int, terms: Terms, clusters: Clusters) -> tuple[list[Estimate], Shadow]:
        scores = self.scores(arm)[terms.rows]
        cluster = clusters.of_episode[self.log.episode_of_row[terms.rows]]
        if terms.group is not None:
            groups = map(terms.members, range(len(terms.names)))
            return [Estimate.from_scores(scores[rows], cluster[rows]) for rows in groups], self.fit.shadow
        estimates = [Estimate.from_scores(column, cluster) for column in projection_scores(scores, terms.matrix()).T]
        return [Estimate(e.value, e.se, max(e.df + 1 - len(estimates), 0)) for e in estimates], self.fit.shadow

    def missing_bounds(self, arm: int, terms: Terms) -> Floats | None:
        """[group, 2]: the effect had each missing outcome been the worst, or the best, for its row's review."""
        if terms.group_of_row is None or self.fit.observed.all():
            return None
        endings = (self.fit.completed(self.log, ending).trajectories for ending in self.fit.outcome_range)
        rows = terms.group_of_row >= 0
        scores = np.sort([row_scores(data, self.estimand, arm)[rows] for data in endings], axis=0)
        group = terms.group_of_row[rows]
        return np.column_stack([np.bincount(group, side) / np.bincount(group) for side in scores])
