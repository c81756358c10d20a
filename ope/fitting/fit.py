"""From a log and an outcome to the arrays that estimators need."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, episode_sums, position_of_rows, sum_before
from ope.errors import LogError
from ope.fitting.encoding import encode
from ope.fitting.outcome_model import cross_fit
from ope.fitting.shadow import Shadow, approval_effect, read_shadow, refuted_by, refuted_by_rewards
from ope.fitting.trajectories import Trajectories, pool
from ope.log.model import Log

_LEAST_ROWS_PER_LEVEL = 20


@dataclass(frozen=True)
class Fit:
    outcome: str
    features: tuple[str, ...]
    shadow: Shadow
    trajectories: Trajectories  # of every episode; the reward is NaN where the outcome is missing

    @cached_property
    def totals(self) -> Floats:
        return episode_sums(self.trajectories.reward, self.trajectories.offsets)

    @cached_property
    def observed(self) -> Bools:
        return np.isfinite(self.totals)

    @cached_property
    def with_outcomes(self) -> Trajectories:
        return self.trajectories if self.observed.all() else self.trajectories.select(self.observed)

    @cached_property
    def outcome_range(self) -> tuple[float, float]:
        worst, best = float(np.nanmin(self.totals)), float(np.nanmax(self.totals))
        return (0.0, 1.0) if {worst, best} <= {0.0, 1.0} else (worst, best)

    def completed(self, log: Log, endings: Floats | float) -> "Fit":
        """As if the episodes with no outcome had ended as given."""
        data, missing = self.trajectories, ~self.observed
        reward = np.nan_to_num(log.rewards(self.outcome))
        reward[data.offsets[1:][missing] - 1] += (endings - episode_sums(reward, data.offsets))[missing]
        return replace(self, trajectories=replace(data, reward=reward))


_FITS: WeakKeyDictionary[Log, dict[tuple[Any, ...], Fit]] = WeakKeyDictionary()


def fit(log: Log, outcome: str, features: tuple[str, ...], shadow: bool, model: Any = None) -> Fit:
    """Fits with the default model are kept for as long as the log lives."""
    log.require_one_phase()
    kept = _FITS.setdefault(log, {}) if model is None else {}
    key = (outcome, features, shadow)
    if key not in kept:
        kept[key] = _fit_and_test(log, outcome, features, read_shadow(log) if shadow else Shadow.unused(log), model)
    kept[key].shadow.warn_if_set_aside()
    return kept[key]


def _fit_and_test(log: Log, outcome: str, features: tuple[str, ...], shadow: Shadow, model: Any) -> Fit:
    fitted = _fit(log, outcome, features, shadow, model)
    if not shadow.used:
        return fitted
    data = fitted.trajectories
    effect = approval_effect(log, shadow.like_control, data.reward_to_go() - data.q[:, 0])
    fallback = refuted_by(log, effect, outcome)
    if fallback is None and outcome not in log.rows:
        fallback = refuted_by_rewards(log, shadow.like_control)
    if fallback is not None:
        return _fit(log, outcome, features, fallback, model)
    return replace(fitted, shadow=replace(shadow, approval_effect=effect))


def _fit(log: Log, outcome: str, features: tuple[str, ...], shadow: Shadow, model: Any) -> Fit:
    totals = log.outcomes(outcome)
    observed = np.isfinite(totals)
    if not observed.any():
        raise LogError(
            f"{log.source}: no episode has a complete {outcome}. Fill it in; an empty cell is never read as 0. "
            "If a `reward` column holds only the final result, use --map reward=outcome."
        )
    arm = np.where(shadow.like_control[np.arange(len(log.arm)), log.arm], 0, log.arm)
    logged = pool(log.propensity, shadow.like_control)
    reward = np.where(observed[log.episode_of_row], log.rewards(outcome), np.nan)
    data = Trajectories(log.offsets, arm, logged, reward, np.zeros(logged.shape))

    rows = log.randomized
    known = pd.concat([log.rows[["step", *features]], shadow.verdicts], axis=1)
    inputs = np.column_stack([encode(known[rows], _LEAST_ROWS_PER_LEVEL), _history(data, shadow)[rows]])
    task = log.by_episode("task").cat.codes.to_numpy(np.int64) if "task" in log.rows else np.zeros(len(totals), int)
    data.q[rows] = cross_fit(
        inputs,
        data.reward_to_go()[rows],
        arm[rows],
        log.episode_of_row[rows],
        logged[rows] != 0,
        task,
        totals,
        model,
    )
    return Fit(outcome, features, shadow, data)


def _history(data: Trajectories, shadow: Shadow) -> Floats:
    """Each row's position, and how the earlier coins that mattered fell, by kind of verdict."""
    kinds = [data.randomized]
    for _, verdict in shadow.verdicts.select_dtypes("category").items():
        common = verdict[data.randomized].value_counts().head(4)
        kinds += [data.randomized & (verdict == kind).to_numpy() for kind in common.index[common > 0]]
    events = np.column_stack([kind & side for kind in kinds for side in (data.arm > 0, data.arm == 0)])
    return np.column_stack([position_of_rows(data.offsets), sum_before(events.astype(float), data.offsets)])
