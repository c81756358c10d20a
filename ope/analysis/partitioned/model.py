"""An outcome model that is fitted on a sample, and travels to every partition."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints, position_of_rows, sum_before
from ope.log.model import Log
from ope.log.partitions import marks_of
from ope.models.encoding import Encoder
from ope.models.fit import unfitted_trajectories
from ope.models.outcome_model import LEAST_ROWS_TO_BOOST, under_each_arm
from ope.models.regressors import unfitted
from ope.models.shadow import Shadow
from ope.models.trajectories import Trajectories


@dataclass(frozen=True)
class SampleModel:
    """Ids put episodes in two halves. Each is predicted from the other half of the sample, so none sees its outcome."""

    columns: tuple[str, ...]
    encoding: Encoder
    halves: tuple[Any, ...]  # None where the sample is too small
    origin: float
    unit: float

    @classmethod
    def of(cls, sample: Log, outcome: str, features: tuple[str, ...], shadow: Shadow, model: Any) -> "SampleModel":
        data = unfitted_trajectories(sample, outcome, shadow.like_control)
        columns = ("step", *features, *shadow.verdicts.select_dtypes("category"))
        encoding, to_go = Encoder.fit(_known(sample, shadow, columns)[data.randomized]), data.reward_to_go()
        origin, unit = (float(np.nanmean(to_go)), float(np.nanstd(to_go)) or 1.0) if model is None else (0.0, 1.0)
        inputs, target = _inputs(encoding, sample, shadow, columns, data), (to_go[data.randomized] - origin) / unit
        drawn, half, halves = data.arm[data.randomized], _half(sample, data), []
        for held_out in (0, 1):
            train = np.flatnonzero((half != held_out) & np.isfinite(target))
            design = _design(inputs[train], drawn[train], sample.n_arms)
            enough = len(train) >= LEAST_ROWS_TO_BOOST
            halves.append(unfitted(model, sample.n_arms - 1).fit(design, target[train]) if enough else None)
        return cls(columns, encoding, tuple(halves), origin, unit)

    def fill(self, data: Trajectories, log: Log, shadow: Shadow) -> None:
        """Set Q on the rows where the coin matters."""
        inputs, half = _inputs(self.encoding, log, shadow, self.columns, data), _half(log, data)
        can_draw = data.logged[data.randomized] != 0
        q = np.zeros(can_draw.shape)
        for held_out, fitted in enumerate(self.halves):
            if fitted is not None:
                rows = np.flatnonzero(half == held_out)
                q[rows] = under_each_arm(
                    fitted, lambda some, arm: _design(inputs[some], arm, log.n_arms), rows, can_draw
                )
        data.q[data.randomized] = self.origin + self.unit * q


def _known(log: Log, shadow: Shadow, columns: tuple[str, ...]) -> pd.DataFrame:
    return pd.concat([log.covariates, shadow.verdicts], axis=1).reindex(columns=list(columns))


def _inputs(encoding: Encoder, log: Log, shadow: Shadow, columns: tuple[str, ...], data: Trajectories) -> Floats:
    rows = data.randomized
    past = [sum_before(1.0 * (rows & side), data.offsets) for side in (data.arm > 0, data.arm == 0)]
    return encoding.transform(
        _known(log, shadow, columns)[rows], position_of_rows(data.offsets)[rows], *(p[rows] for p in past)
    )


def _design(inputs: Floats, arm: Ints, arms: int) -> Floats:
    return np.column_stack([inputs, np.eye(arms)[arm, 1:]])


def _half(log: Log, data: Trajectories) -> Ints:
    return (marks_of(log.by_episode("episode")) % 2)[data.episode_of_row[data.randomized]]
