"""One partition to its sums. This is what runs on a worker."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ope.analysis.evaluation.ranges import missing_by_arm
from ope.analysis.evaluation.scoring import chance_of_review
from ope.analysis.partitioned.model import SampleModel
from ope.analysis.partitioned.sums import GAIN, PolicySums, Sums
from ope.arrays import Bools, Floats, episode_sums
from ope.errors import LogError, gathered_warnings
from ope.estimators import weighting
from ope.log.assignment import from_pscore
from ope.log.model import Log
from ope.log.partitions import Partition, PartitionReader, Strays
from ope.log.randomization import Draws
from ope.models.approvals import approval_scores
from ope.models.fit import unfitted_trajectories
from ope.models.shadow import Shadow, recorded_shadow
from ope.models.trajectories import Trajectories, merge_equivalent_arms
from ope.policy import Policy, target_probabilities
from ope.support import explain_unsupported, is_supported, supported_target

ESTIMATORS = {"dr": weighting.dr_scores, "tis": weighting.tis_scores, "pdis": weighting.pdis_scores}


class VerdictsUnusable(Exception):
    """In this partition, though they were fine in the sample."""


@dataclass(frozen=True)
class PartitionScorer:
    reader: PartitionReader
    policies: list[tuple[str, Policy]]  # the baseline comes first
    outcome: str
    estimator: str
    model: SampleModel | None
    uses_shadow: bool
    by_task: bool
    n_arms: int
    centre: float  # taken off before squaring, so that no digits are lost

    def __call__(self, partition: Partition) -> tuple[Sums | None, Strays]:
        log, strays = self.reader.read(partition)
        return None if log is None else self.sums_of(log), strays

    def sums_of(self, log: Log) -> Sums:
        log = self._like_the_sample(log)
        shadow = recorded_shadow(log) if self.uses_shadow else Shadow.unused(log)
        if shadow.set_aside:
            raise VerdictsUnusable(shadow.set_aside)
        data = unfitted_trajectories(log, self.outcome, shadow.like_control)
        totals = episode_sums(data.reward, data.offsets)
        observed = np.isfinite(totals)
        if self.model is not None:
            self.model.fill(data, log, shadow)
        with gathered_warnings(pass_on=False) as warnings:
            sums, by_cluster, unsupported = self._policies(log, shadow, data, observed)
        known = totals[observed]
        return Sums(
            episodes=log.n_episodes,
            observed=len(known),
            powers=np.array([((known - self.centre) ** power).sum() for power in (1, 2, 4)]),
            ends=Counter(
                {float(end): int((known == end).sum()) for end in ([known.min(), known.max()] if len(known) else [])}
            ),
            missing_by_arm=np.array(missing_by_arm(log, ~observed), dtype=float),
            coins=_coin_sums(log, shadow),
            approvals=_approval_products(log, shadow, data.reward_to_go() - self.centre),
            policies=dict(enumerate(sums)),
            by_task=by_cluster if self.by_task else None,
            gain_products=None if self.by_task else by_cluster,
            unsupported=unsupported,
            concern=next(iter(log.concerns), None),
            warnings=dict.fromkeys(warnings, 1),
        )

    def _like_the_sample(self, log: Log) -> Log:
        if self.by_task and "task" not in log.rows:
            raise LogError(f"{log.source}: some episodes have no task. Give each a task, or use --cluster episode.")
        if log.n_arms == self.n_arms:
            return log
        if log.n_arms > self.n_arms or any(name.startswith("propensity") for name in log.rows):
            raise LogError(
                f"{log.source}: has {log.n_arms} arms, and a sample of the log has {self.n_arms}. "
                "Give every file the columns propensity_0, propensity_1, ... for all the arms."
            )
        chances = np.where(log.eligible, log.rows["pscore"], 1.0)  # no row here happened to draw the last arm
        return replace(log, propensity=from_pscore(chances, log.arm, self.n_arms))

    def _policies(
        self, log: Log, shadow: Shadow, data: Trajectories, observed: Bools
    ) -> tuple[list[PolicySums], pd.DataFrame | Floats, str | None]:
        # Scores are linear in the outcome, so bounds for a missing one follow from its score at 0 and its weight.
        reward = np.nan_to_num(log.rewards(self.outcome))
        reward[data.offsets[1:][~observed] - 1] -= episode_sums(reward, data.offsets)[~observed]
        data, rows = replace(data, reward=reward), observed[data.episode_of_row]
        offsets = data.offsets if observed.all() else data.select(observed).offsets
        tasks = log.by_episode("task")[observed] if self.by_task else None
        base_target = target_probabilities(*self.policies[0], log)
        sums, kept, base = [], [], None
        for k, (name, policy) in enumerate(self.policies):
            target = supported_target(name, policy, log) if k else base_target
            pooled = merge_equivalent_arms(target, shadow.like_control)
            scores, (arriving, final) = ESTIMATORS[self.estimator](data, pooled), weighting.weights(data, pooled)
            base = base or (scores, final)
            more = final - base[1]
            figures = np.array(
                [scores - self.centre, scores - base[0], final, np.maximum(-more, 0), np.maximum(more, 0)]
            )
            known = figures[:, observed]
            by_position = [
                weighting.sums_by_position(offsets, arriving[rows], final[observed], amount[rows])
                for amount in (chance_of_review(log, target), np.nan_to_num(pooled[:, 0] - target[:, 0]))
            ]
            differ = np.count_nonzero(np.nan_to_num(target) != np.nan_to_num(base_target))
            support = (int(np.count_nonzero(final[observed])), float(final[observed].max(initial=0)), int(differ))
            missing = figures[:, ~observed].sum(axis=1)
            sums.append(PolicySums(known.sum(axis=1), (known**2).sum(axis=1), *support, *by_position, missing))  # type: ignore[call-arg]
            kept.append(known[GAIN] if tasks is None else _by_task(tasks, known))
        unsupported = None if is_supported(log, base_target) else explain_unsupported(log, base_target)
        if tasks is None:
            return sums, np.einsum("ie,je->ij", gains := np.array(kept), gains), unsupported
        table = np.vstack([_by_task(tasks, np.ones((1, len(tasks)))), *kept]).T
        return sums, pd.DataFrame(table, tasks.cat.categories)[table[:, 0] > 0], unsupported


def _by_task(tasks: pd.Series, figures: Floats) -> Floats:
    codes = tasks.cat.codes.to_numpy()
    return np.array([np.bincount(codes, figure, len(tasks.cat.categories)) for figure in figures], dtype=float)


def _coin_sums(log: Log, shadow: Shadow) -> Floats:
    sums = []
    for arm in range(1, log.n_arms):
        coin, approved = Draws.of(log, arm), shadow.like_control[:, arm]
        sums.append(
            [part.sum() for rows in (coin.rows, approved) for part in (coin.surprise[rows], coin.variance[rows])]
        )
    return np.array(sums)


def _approval_products(log: Log, shadow: Shadow, residual: Floats) -> Floats:
    scores, episodes = approval_scores(log, shadow.like_control, residual)
    counts = np.bincount(episodes, minlength=log.n_episodes)
    columns = np.array([np.bincount(episodes, scores, log.n_episodes), counts, counts > 0])
    return np.einsum("ie,je->ij", columns, columns)
