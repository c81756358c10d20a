"""The outcome model's inputs: a row's features and verdicts, and a summary of its episode so far."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, offsets_of, position_of_rows, sum_before
from ope.log.model import Log
from ope.log.randomization import leakage_evidence, treatment_draws
from ope.models.encoding import Encoder
from ope.models.trajectories import Trajectories
from ope.text.columns import WideField, lengths_of
from ope.tuning import TUNING


@dataclass(frozen=True)
class ModelInputs:
    """The choice of inputs. It is made on one log, and can then be applied to other partitions of that log.

    Attributes:
        encoder: For the step, the features and the verdicts.
        verdict_kinds: (column, verdict) pairs. Earlier draws are counted overall, and apart for each of these.
        proximal_means: The proximal results whose running totals are inputs, each with the mean that is subtracted.
        wide: The encoding of each wide feature. The length of its text is also one of the ordinary inputs.
    """

    encoder: Encoder
    verdict_kinds: tuple[tuple[str, str], ...]
    proximal_means: dict[str, float]
    wide: tuple[WideField, ...]

    @classmethod
    def choose(
        cls, log: Log, known: pd.DataFrame, data: Trajectories, rows: Bools, use_proximals: bool
    ) -> "ModelInputs":
        """Choose the inputs for the marked rows. `known` holds the step, features and verdicts of every row."""
        kinds: list[tuple[str, str]] = []
        for name, verdict in known.filter(log.family("shadow_verdict")).select_dtypes("category").items():
            commonest = verdict[data.randomized].value_counts().head(TUNING.verdict_kinds)
            kinds += [(str(name), kind) for kind in commonest.index[commonest > 0]]
        encoder = Encoder.fit(known if rows.all() else known[rows])
        wide = tuple(
            log.wide[name].field for name in log.wide.among(known.columns.difference(log.family("shadow_verdict")))
        )
        return cls(encoder, tuple(kinds), _usable_proximals(log) if use_proximals else {}, wide)

    @property
    def wide_names(self) -> list[str]:
        """The names of the wide features."""
        return [field.name for field in self.wide]

    def matrix(self, log: Log, known: pd.DataFrame, data: Trajectories, rows: Bools) -> Floats:
        """Return the inputs of the marked rows, which must include every decision, shape [marked rows, columns]."""
        known, decisions, arm = known if rows.all() else known[rows], data.randomized[rows], data.arm[rows]
        offsets = offsets_of(np.bincount(data.episode_of_row[rows]))
        verdicts = known.reindex(columns=list(dict(self.verdict_kinds)))
        history: list[np.ndarray] = [position_of_rows(data.offsets)[rows]]
        for counted in (decisions, *((verdicts[name] == kind).to_numpy() for name, kind in self.verdict_kinds)):
            for drew in (arm > 0, arm == 0):
                history.append(sum_before(decisions & counted & drew, offsets).astype(np.float32))
        proximals = log.rows.reindex(columns=list(self.proximal_means))
        for name, mean in self.proximal_means.items():
            history.append(sum_before((proximals[name] - mean).fillna(0).to_numpy(), data.offsets)[rows])
        lengths = (np.log1p(lengths_of(column)) for _, column in known.reindex(columns=self.wide_names).items())
        return self.encoder.transform(known, *history, *lengths)


def _usable_proximals(log: Log) -> dict[str, float]:
    """Return the mean of each proximal result that shows no leakage.

    A result that is measured over a window can depend on later draws, which would bias every estimate. So even weak
    evidence of that rules it out.
    """
    draws, means = treatment_draws(log), {}
    for name in log.family("proximal"):
        if (values := log.rows[name]).nunique() > 1:
            centred = (values - values.mean()).fillna(0).to_numpy()
            if leakage_evidence(centred, draws, log.offsets, own_row=False) < TUNING.proximal_leakage_z:
                means[name] = values.mean()
    return means
