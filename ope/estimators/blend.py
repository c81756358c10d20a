"""How far `auto` goes from the blip model towards doubly robust weights."""

from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats, Ints, compiled
from ope.estimators.snmm import BlipModel
from ope.models.trajectories import Decisions

_CARRIES = np.linspace(0, 1, 41)
# The bias that the blip model is presumed to leave, as a share of all the effects that the policy moves. On the
# benchmark's worlds it leaves up to about this much.
_PRESUMED_BIAS = 0.04
_LEAST_DECISIONS = 60
_PROBE_VARIANCE, _MISFIT_Z = 5.0, 3.0


@dataclass(frozen=True)
class Blend:
    carry: float
    carry_for_errors: float  # higher, by as much as adds the squared bias that may remain to the variance
    misfit: Floats  # per episode, scores with mean 0 if the blips are right

    def scores(self, model: BlipModel) -> Floats:
        spread = model.scores(self.carry_for_errors)
        return spread - spread.mean() + model.scores(self.carry).mean()


def why_no_blips(data: Decisions) -> str | None:
    """Why plain DR is the better choice, if it is."""
    if np.isnan(data.logged).any():
        return "pscore does not give every arm's probability"
    if data.first.all():
        return "no episode has two coins that matter"
    return "the log is too small to fit blips" if len(data.arm) < _LEAST_DECISIONS else None


def blend(model: BlipModel) -> Blend:
    """The carry with the least squared bias plus variance. As a log grows it goes to 1, where no bias is left.

    The variance comes from the logged odds, not from the draws: when no episode follows a policy to the end, the
    draws would make full weights look harmless.
    """
    data, count = model.data, len(model.data.totals)
    assert model.design.pilot is not None
    variances = _variances(model)
    added, misfit = variances - variances[0], _misfit_scores(model, variances)
    moved = np.abs(((model.target - data.logged)[:, 1:] * model.design.pilot).sum(axis=1)).sum() / count
    presumed = (_PRESUMED_BIAS * 2 * moved * data.totals.std()) ** 2
    found = max(misfit.mean() ** 2 - _MISFIT_Z**2 * misfit.var() / count, 0.0)
    error = (1 - _CARRIES) ** 2 * (presumed + found) + added
    best = len(error) - 1 - int(np.argmin(error[::-1]))  # on a tie, the carry that assumes less
    allowed = (1 - _CARRIES[best]) ** 2 * (presumed / 3 + found) + added[best]  # a third: anywhere up to the presumed
    for_errors = np.interp(np.sqrt(allowed), np.sqrt(added), _CARRIES)
    return Blend(float(_CARRIES[best]), max(float(for_errors), float(_CARRIES[best])), misfit)


def misfit_scores(model: BlipModel) -> Floats:
    """What weights would add to the first-order correction, judged at the largest carry that the log can bear."""
    return _misfit_scores(model, _variances(model))


def _misfit_scores(model: BlipModel, variances: Floats) -> Floats:
    bearable = variances <= _PROBE_VARIANCE * variances[0]
    probe = max(float(_CARRIES[bearable][-1]), float(_CARRIES[1]))
    return (model.scores(probe) - model.scores(0.0)) / probe


def _variances(model: BlipModel) -> Floats:
    """Of the correction, at each carry."""
    data = model.data
    squares = np.divide(model.target**2, data.logged, out=np.zeros(data.logged.shape), where=data.logged > 0)
    growth = _growth(np.maximum(squares.sum(axis=1) - 1, 0), data.offsets, _CARRIES**2)
    return growth * max(float(model.residual.var()), 1e-300) / len(data.totals) ** 2


@compiled
def _growth(ratio_variance: Floats, offsets: Ints, squared_carries: Floats) -> Floats:
    """The sum over decisions of the expected squared correction weight."""
    totals = np.zeros(len(squared_carries))
    for k in range(len(squared_carries)):
        for episode in range(len(offsets) - 1):
            carried = 1.0
            for row in range(offsets[episode], offsets[episode + 1]):
                totals[k] += carried * ratio_variance[row]
                carried = min(carried * (1 + squared_carries[k] * ratio_variance[row]), 1e100)
    return totals
