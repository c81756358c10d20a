"""A pilot as it might have looked under per-call randomization, from which other designs can be predicted."""

from dataclasses import replace

import numpy as np
import pandas as pd

import ope
from ope.arrays import Bools
from ope.models.shadow import recorded_shadow


def as_per_call(pilot: ope.Log) -> ope.Log:
    """Return the pilot, with its arms drawn again if it has regimes.

    The new arms have no effect on the outcomes, so only the standard errors from such a log mean anything.
    """
    return pilot if pilot.regimes is None else _redrawn(pilot)


def approvals(pilot: ope.Log) -> Bools:
    """Return which arms would act like control, shape [rows, arms], even where the pilot could not have drawn them."""
    return recorded_shadow(_redrawn(pilot)).like_control


def _redrawn(pilot: ope.Log) -> ope.Log:
    """Return the pilot as if each eligible call had been reviewed with probability 1/2."""

    def redraw() -> ope.Log:
        rng, treatments = np.random.default_rng(0), pilot.n_arms - 1
        even = np.r_[0.5, np.full(treatments, 0.5 / treatments)]
        arm = rng.choice(pilot.n_arms, len(pilot.rows), p=even) * pilot.eligible
        rows = pilot.rows.drop(columns="verdict", errors="ignore").assign(assigned=arm, **_all_verdicts(pilot, rng))
        propensity = np.where(pilot.eligible[:, None], even, np.eye(1, pilot.n_arms))
        return replace(pilot, rows=rows, propensity=propensity, regimes=None, blocks=(), randomized_by=None, faults=())

    return pilot.memoize("redrawn", redraw)


def _all_verdicts(pilot: ope.Log, rng: np.random.Generator) -> dict[str, pd.Series]:
    """Return each column of shadow verdicts, with the real verdicts copied in, and with no empty cell.

    A pilot needs no verdict where its design could not review. Any that it lacks is sampled from those that it has.
    """
    columns = {}
    for name, needed in recorded_shadow(pilot).verdicts.items():
        verdicts = needed.astype(object).where(needed.notna(), pilot.rows[name].astype(object))
        if (known := verdicts.notna()).any():
            verdicts[~known] = rng.choice(verdicts[known].to_numpy(), (~known).sum())
        columns[str(name)] = verdicts.astype("str").astype("category")
    return columns
