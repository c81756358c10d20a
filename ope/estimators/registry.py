"""The estimators of a policy's value, by name: what each is given, and what it says of itself."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ope.analysis.evaluation.scoring import Scored, Scorer
from ope.arrays import Floats, episode_sums
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, shown
from ope.estimators import direct, weighting
from ope.estimators.blend import blend, misfit_scores, why_no_blips
from ope.inference.limits import LEAST_ESS
from ope.models.trajectories import Trajectories

Estimator = Callable[[Scorer], Scored]

_MOST_WEIGHT_DROPPED = 0.02
_FITTED_Q = Diagnostic(Code.FITTED_Q_BIAS, "the interval leaves out the bias of the fitted Q")
_MARKOV = Diagnostic(
    Code.MARKOV_ASSUMPTION,
    "a row's features are taken to hold all of the past that matters, and the interval does not allow for less",
)


def _weighted(scores: Callable[[Trajectories, Floats], Floats], method: str) -> Estimator:
    return lambda scorer: Scored(scores(scorer.data, scorer.acts), method)


_dr = _weighted(weighting.dr_scores, "doubly robust")
_sntis = _weighted(weighting.sntis_scores, "self-normalised trajectory importance sampling")


def _snpdis(scorer: Scorer) -> Scored:
    # A final outcome arrives after the longest episode's last row, so that adding a constant to it adds the same.
    scores = weighting.sntis_scores if scorer.fit.outcome in scorer.log.rows else weighting.snpdis_scores
    return _weighted(scores, "self-normalised per-decision importance sampling")(scorer)


def _without_decisions(estimator: Estimator) -> Estimator:
    """If no coin mattered, every policy is worth the mean outcome, and there is nothing to fit."""
    return lambda scorer: estimator(scorer) if scorer.data.randomized.any() else _dr(scorer)


def _auto(scorer: Scorer) -> Scored:
    if reason := why_no_blips(scorer.data.decisions):
        return replace(_dr(scorer), method=f"doubly robust, as {reason}")
    model = scorer.blip_model()
    choice = blend(model)
    method = f"blip model, {choice.carry:.0%} of the way to doubly robust weights"
    return Scored(choice.scores(model), method, scorer.ess < LEAST_ESS, choice.carry, (choice.misfit,), model.doubts)


def _snmm(scorer: Scorer) -> Scored:
    if np.isnan(scorer.data.logged).any():
        raise LogError(
            f"{scorer.log.source}: snmm needs every arm's probability, and pscore gives only one of three or more. "
            "Log propensity_0, propensity_1, ..., or use --estimator dr."
        )
    model = scorer.blip_model()
    first_order = model.scores(0.0)
    if scorer.basis is None:
        return Scored(first_order, "blip model on a learned basis", True, 0.0, (misfit_scores(model),), model.doubts)
    plain = model.scores(None)
    misfits = (first_order - plain, misfit_scores(model))
    return Scored(plain, "blip model on the given basis", True, 0.0, misfits, model.doubts)


def _q(scorer: Scorer) -> Floats:
    return scorer.on_decisions(scorer.fit.nuisances.fitted_q(scorer.pooled))


def _state_weights(scorer: Scorer) -> Floats:
    """Per row, the ratio for its state times that for its draw."""
    arriving = scorer.fit.nuisances.state_ratios(scorer.pooled)[scorer.rows]
    return arriving * weighting.ratios(scorer.data, scorer.acts)


def _dm(scorer: Scorer) -> Scored:
    weights = _state_weights(scorer)[scorer.data.randomized]
    scores = direct.dm_scores(scorer.data.decisions, scorer.choices, _q(scorer), weights)
    return Scored(scores, "fitted Q", True, 0.0, doubts=(_FITTED_Q,))


def _mis(scorer: Scorer) -> Scored:
    scores = episode_sums(_state_weights(scorer) * scorer.data.reward, scorer.data.offsets)
    return Scored(scores, "importance sampling with state ratios", True, 0.0, doubts=(_MARKOV,))


def _mdr(scorer: Scorer) -> Scored:
    weights = _state_weights(scorer)[scorer.data.randomized]
    scores = direct.corrected_scores(scorer.data.decisions, scorer.choices, _q(scorer), weights)
    return Scored(scores, "doubly robust with state ratios", True, 0.0, doubts=(_MARKOV,))


def _tamed(tame: Callable[[Floats, float], Floats], verb: str) -> Estimator:
    def estimate(scorer: Scorer) -> Scored:
        result = direct.tamed_scores(scorer.data.decisions, scorer.choices, _q(scorer), tame)
        if result.dropped <= _MOST_WEIGHT_DROPPED:
            return Scored(result.scores, f"doubly robust, with next to no weight {verb}")
        method = f"doubly robust, with weights {verb} past {result.limit:g} ({result.dropped:.0%} of their sum)"
        return Scored(result.scores, method, True, doubts=(_FITTED_Q,))

    return estimate


ESTIMATORS: dict[str, Estimator] = {
    "auto": _auto,
    "dr": _dr,
    "snmm": _without_decisions(_snmm),
    "dm": _without_decisions(_dm),
    "tis": _weighted(weighting.tis_scores, "trajectory importance sampling"),
    "pdis": _weighted(weighting.pdis_scores, "per-decision importance sampling"),
    "sntis": _sntis,
    "snpdis": _snpdis,
    "sndr": _without_decisions(_weighted(weighting.sndr_scores, "self-normalised doubly robust")),
    "switch-dr": _without_decisions(_tamed(direct.switched, "dropped")),
    "shrinkage-dr": _without_decisions(_tamed(direct.shrunk, "shrunk")),
    "mis": _mis,
    "mdr": _without_decisions(_mdr),
}


def resolve_estimator(name: str) -> str:
    """The listed spelling of a name."""
    listed = str(name).strip().lower().replace("_", "-")
    if listed not in ESTIMATORS:
        raise LogError(f"There is no estimator {shown(name)}. Choose from: {', '.join(ESTIMATORS)}.")
    return listed
