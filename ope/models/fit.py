"""From a log and an outcome to the arrays that estimators need."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, episode_sums, position_of_rows, sum_before
from ope.errors import LogError
from ope.inference.small_sample import Event, residual_scale
from ope.log.model import Log
from ope.log.randomization import Draws, leakage_evidence
from ope.models.approvals import approval_effect, priced_in, refuted_by
from ope.models.blip_design import BlipDesign
from ope.models.blips import Basis
from ope.models.encoding import encode
from ope.models.nuisances import Nuisances
from ope.models.outcome_model import LeastSquares, Regression
from ope.models.shadow import Shadow, read_shadow
from ope.models.trajectories import Trajectories, merge_equivalent_arms

_SIGN_OF_FORESIGHT = 2.5


@dataclass(frozen=True)
class Fit:
    outcome: str
    features: tuple[str, ...]
    shadow: Shadow
    trajectories: Trajectories  # of every episode; the reward is NaN where the outcome is missing
    nuisances: Nuisances
    earlier_results: tuple[str, ...]  # proximal columns whose past values the outcome model reads
    declared_range: tuple[float, float] | None = None

    @cached_property
    def totals(self) -> Floats:
        return episode_sums(self.trajectories.reward, self.trajectories.offsets)

    @cached_property
    def observed(self) -> Bools:
        return np.isfinite(self.totals)

    @cached_property
    def with_outcomes(self) -> Trajectories:
        return self.trajectories if self.observed.all() else self.trajectories.select(self.observed)

    def blip_design(self, basis: Basis | None = None) -> BlipDesign:
        """For the episodes with outcomes, from a basis on every decision; by default, the learned one."""
        if basis is None:
            return self._learned_design
        return BlipDesign(
            self.with_outcomes.decisions, basis.select(self.observed[self.trajectories.decisions.episode])
        )

    @cached_property
    def _learned_design(self) -> BlipDesign:
        return self.blip_design(self.nuisances.basis)

    @cached_property
    def outcome_range(self) -> tuple[float, float]:
        return self.declared_range or possible_range(self.totals)

    @cached_property
    def event(self) -> Event | None:
        return Event.of(self.totals)

    @cached_property
    def surprise(self) -> float:
        return residual_scale(self.totals[self.observed])

    @cached_property
    def observed_rows(self) -> Bools | slice:
        """Those of episodes that have an outcome."""
        return slice(None) if self.observed.all() else self.observed[self.trajectories.episode_of_row]

    @cached_property
    def binary(self) -> bool:
        return bool(np.isin(self.totals[self.observed], (0, 1)).all())

    def earlier_results_note(self) -> str:
        return f" Earlier rows' {', '.join(self.earlier_results)} also cut variance." * bool(self.earlier_results)

    def inputs_note(self) -> str:
        return f"Features used: {', '.join(self.features) or 'none'}.{self.earlier_results_note()}"

    def completed(self, log: Log, endings: Floats | float) -> "Fit":
        """As if the episodes with no outcome had ended as given."""
        data, missing = self.trajectories, ~self.observed
        reward = np.nan_to_num(log.rewards(self.outcome))
        reward[data.offsets[1:][missing] - 1] += (endings - episode_sums(reward, data.offsets))[missing]
        return replace(self, trajectories=replace(data, reward=reward))


def possible_range(results: Floats) -> tuple[float, float]:
    """That of the results seen; but one that is only ever 0, or only ever 1, could have been the other."""
    least, most = float(np.nanmin(results)), float(np.nanmax(results))
    return (0.0, 1.0) if {least, most} <= {0.0, 1.0} else (least, most)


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
    fallback = refuted_by(log, effect, outcome) or priced_in(log, outcome, shadow.like_control)
    if fallback is not None:
        return _fit(log, outcome, features, fallback, model)
    return replace(fitted, shadow=replace(shadow, approval_effect=effect))


def unfitted_trajectories(log: Log, outcome: str, like_control: Bools) -> Trajectories:
    """Q is still 0."""
    arm = np.where(like_control[np.arange(len(log.arm)), log.arm], 0, log.arm).astype(np.int8)  # less to read
    logged = merge_equivalent_arms(log.propensity, like_control)
    reward = np.where(np.isfinite(log.outcomes(outcome))[log.episode_of_row], log.rewards(outcome), np.nan)
    return Trajectories(log.offsets, arm, logged, reward, np.zeros(logged.shape))


def _fit(log: Log, outcome: str, features: tuple[str, ...], shadow: Shadow, model: Any) -> Fit:
    totals = log.outcomes(outcome)
    if np.isnan(totals).all():
        raise LogError(
            f"{log.source}: no episode has a complete {outcome}. Fill it in; an empty cell is never read as 0. "
            "If a `reward` column holds only the final result, use --map reward=outcome."
        )
    data = unfitted_trajectories(log, outcome, shadow.like_control)
    arm, logged = data.arm, data.logged
    rows, state = log.randomized, log.rows[["step", *features]]
    known = pd.concat([state, shadow.verdicts], axis=1)
    earlier = {} if isinstance(model, LeastSquares) else _earlier_results(log, features)
    past = [column[rows] for column in (*_history(data, shadow), *earlier.values())]
    task = log.by_episode("task").cat.codes.to_numpy(np.int64) if "task" in log.rows else np.zeros(len(totals), int)
    inputs = encode(known if rows.all() else known[rows], *past)
    regression = Regression(inputs, arm[rows], log.episode_of_row[rows], logged[rows] != 0, task, totals, model)
    if isinstance(model, LeastSquares):
        data.q[rows] = model.predict(data.reward_to_go(), arm, logged != 0, rows & ~data.randomized)[rows]
    else:
        data.q[rows] = regression.cross_fit(data.reward_to_go()[rows])
    nuisances = Nuisances(data, state, known, regression.select(data.randomized[rows]))
    return Fit(outcome, features, shadow, data, nuisances, tuple(earlier))


def _earlier_results(log: Log, features: tuple[str, ...]) -> dict[str, Floats]:
    """Running totals of proximal results, unless the user has picked the inputs.

    A result measured over a window may depend on later coins, so the least sign of that rules it out.
    """
    if len(features) < len(log.covariates.columns) - 1:
        return {}
    coins, totals = [Draws.of(log, arm) for arm in range(1, log.n_arms)], {}
    for name in log.family("proximal"):
        if (values := log.rows[name]).nunique() > 1:
            centred = (values - values.mean()).fillna(0).to_numpy()
            if leakage_evidence(centred, coins, log.offsets, own_row=False) < _SIGN_OF_FORESIGHT:
                totals[name] = sum_before(centred, log.offsets)
    return totals


def _history(data: Trajectories, shadow: Shadow) -> Iterator[Floats]:
    """Each row's position, and how the earlier coins that mattered fell, by kind of verdict."""
    kinds = [data.randomized]
    for _, verdict in shadow.verdicts.select_dtypes("category").items():
        common = verdict[data.randomized].value_counts().head(4)
        kinds += [data.randomized & (verdict == kind).to_numpy() for kind in common.index[common > 0]]
    yield position_of_rows(data.offsets).astype(np.float32)
    for kind, side in product(kinds, (data.arm > 0, data.arm == 0)):
        yield sum_before(kind & side, data.offsets).astype(np.float32)  # counts, so nothing is lost
