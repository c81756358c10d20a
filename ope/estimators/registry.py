"""The estimators of a policy's value, by name. To add one, write its function and list it in `ESTIMATORS`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ope.arrays import Floats, episode_sums
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, shown
from ope.estimators import direct, weighting
from ope.estimators.blend import Blend, choose_probe, misfit_scores
from ope.estimators.interface import Estimator, EstimatorInput, Method, Scorer, Scores
from ope.estimators.pairing import blend_with_plain_difference
from ope.estimators.paths import path_estimate
from ope.estimators.snmm import Response
from ope.inference.estimate import effective_sample_size
from ope.models.trajectories import Trajectories
from ope.tuning import TUNING

_MAX_SNMM_ARMS = 32
_FITTED_Q = Diagnostic(Code.FITTED_Q_BIAS, "the interval does not allow for bias in the fitted Q")
_MARKOV = Diagnostic(Code.MARKOV_ASSUMPTION, "the interval assumes that a row's features are a Markov state")


def from_arrays(scores: Callable[[Trajectories, Floats], Floats], description: str, per_episode: bool) -> Estimator:
    """Make an estimator of a function `scores(data, target)`.

    Set `per_episode` if each score depends on its own episode alone. The estimator then also works by partition.
    """

    def score(inputs: EstimatorInput) -> Scores:
        return Scores(scores(inputs.data, inputs.target), Method(description))

    return Estimator(score, (lambda _sample: score) if per_episode else None)


_DR = from_arrays(weighting.dr_scores, "doubly robust", per_episode=True)


def _needing_decisions(score: Scorer) -> Estimator:
    """Make an estimator that falls back to `dr` if no draw could have mattered, as there is then no model to fit."""
    return Estimator(lambda inputs: score(inputs) if inputs.data.randomized.any() else _DR.score(inputs))


def _auto(inputs: EstimatorInput) -> Scores:
    if inputs.regime is not None:
        scores, _ = path_estimate(inputs.log, inputs.regime, inputs.fit.totals)
        return Scores(scores[inputs.fit.observed], Method("paired differences of branches"))
    if capped := _with_capped_weights(inputs):
        return capped
    if reason := inputs.why_no_blips:
        scores, weight = blend_with_plain_difference(inputs, _DR.score(inputs).values)
        blended = f"; moved {weight:.0%} of the way to the plain difference of means" if weight else ""
        return Scores(scores, Method(f"doubly robust, because {reason}{blended}"))
    return _blended(inputs.blend, inputs.blip_model.scores, inputs.blip_model.diagnostics())


def _with_capped_weights(inputs: EstimatorInput) -> Scores | None:
    """Score a policy that is far from all of a log's regimes, or return None for any other policy or log.

    Such a policy is followed only by a few random episodes, whose weights can put the unbiased estimate far outside the
    outcome's range. Capping them gives a figure of the right size, which is biased and is never trusted.
    """
    if inputs.fit.mixture is None or inputs.log_size != 1:
        return None
    data, target, shares = inputs.data.decisions, inputs.decision_target, inputs.fit.mixture.shares
    weights, n_episodes = direct.cumulative_weights(data, target), len(data.totals)
    cap = max(n_episodes / TUNING.min_bounded_ess, 1.01 / shares[shares > 0].min())  # no regime's own weight reaches it
    has_followers = effective_sample_size(inputs.weights[1]) >= TUNING.min_ess
    if weights.max(initial=0) <= max(cap, n_episodes * TUNING.max_weight_share * has_followers):
        return None
    message = "a few episodes had weights so large that they were capped, so the estimate is biased"
    diagnostic = Diagnostic(Code.LOW_ESS, message, remedy="run the policy as a regime")
    method = Method(f"doubly robust, with weights capped at {cap:.0f}", model_based=True, diagnostics=(diagnostic,))
    return Scores(direct.corrected_scores(data, target, data.q, np.minimum(weights, cap)), method)


def _auto_for_partitions(sample: EstimatorInput) -> Scorer:
    if sample.why_no_blips:
        return _DR.score
    blend, basis = sample.blend, sample.fit.on_demand.basis_model
    fitted = sample.blip_model.scorer(Response.outcome(sample.data.decisions))

    def score(inputs: EstimatorInput) -> Scores:
        outcome = Response.outcome(inputs.data.decisions)
        return _blended(blend, fitted.apply(inputs.fit.blip_terms(basis), inputs.decision_target, outcome))

    return score


def _blended(blend: Blend, scores: Callable[[float], Floats], diagnostics: tuple[Diagnostic, ...] = ()) -> Scores:
    description = f"blip model, {blend.trace:.0%} of the way to doubly robust weights"
    method = Method(description, trace=blend.trace, diagnostics=diagnostics)
    return Scores(scores(blend.trace), method, scores(blend.error_trace), (misfit_scores(scores, blend.probe),))


def _model_based(description: str, *diagnostics: Diagnostic) -> Method:
    return Method(description, model_based=True, trace=0.0, diagnostics=diagnostics)


def _snmm(inputs: EstimatorInput) -> Scores:
    if inputs.fit.mixture is not None:
        raise LogError(f"{inputs.log.source}: snmm needs a draw at every call, and this log has regimes. Use auto.")
    if np.isnan(inputs.data.logged).any():
        raise LogError(
            f"{inputs.log.source}: snmm needs every arm's probability, and pscore gives only one of three or more. "
            "Log propensity_0, propensity_1, ..., or use --estimator dr."
        )
    if inputs.log.n_arms > _MAX_SNMM_ARMS:
        raise LogError(
            f"{inputs.log.source}: has {inputs.log.n_arms:,} arms, and snmm fits a model for each of at most "
            f"{_MAX_SNMM_ARMS}. Use --estimator dr."
        )
    model = inputs.blip_model
    misfit = misfit_scores(model.scores, choose_probe(model))
    method = _model_based("blip model on a learned basis", *model.diagnostics())
    if inputs.basis is None:
        return Scores(model.scores(0.0), method, misfits=(misfit,))
    # The user's basis is assumed to be right, so the first-order correction is not applied. It is a second test of fit.
    uncorrected, method = model.scores(None), replace(method, description="blip model on the given basis")
    return Scores(uncorrected, method, misfits=(model.scores(0.0) - uncorrected, misfit))


def _snpdis(inputs: EstimatorInput) -> Scores:
    # A final outcome is treated as arriving after the longest episode's last row. Then adding a constant to the
    # outcome adds the same constant to the estimate.
    is_final = inputs.fit.nuisances.outcome in inputs.log.rows
    scores = (weighting.sntis_scores if is_final else weighting.snpdis_scores)(inputs.data, inputs.target)
    return Scores(scores, Method("self-normalized per-decision importance sampling"))


def _target_q(inputs: EstimatorInput) -> Floats:
    """Return the target policy's fitted Q, shape [decisions, arms]."""
    return inputs.fit.on_demand.target_q(inputs.merged)[inputs.fit.observed_decisions]


def _state_weights(inputs: EstimatorInput) -> Floats:
    """Return each row's state ratio times its importance ratio, shape [rows]."""
    state_ratios = inputs.fit.on_demand.state_ratios(inputs.merged)[inputs.fit.observed_rows]
    return state_ratios * inputs.data.ratios(inputs.target)


def _mis(inputs: EstimatorInput) -> Scores:
    scores = episode_sums(_state_weights(inputs) * inputs.data.reward, inputs.data.offsets)
    return Scores(scores, _model_based("importance sampling with state ratios", _MARKOV))


def _mdr(inputs: EstimatorInput) -> Scores:
    weights = _state_weights(inputs)[inputs.data.randomized]
    scores = direct.corrected_scores(inputs.data.decisions, inputs.decision_target, _target_q(inputs), weights)
    return Scores(scores, _model_based("doubly robust with state ratios", _MARKOV))


def _dm(inputs: EstimatorInput) -> Scores:
    values, _ = direct.direct_terms(inputs.data.decisions, inputs.decision_target, _target_q(inputs))
    influence = _mdr(inputs).values  # this is dm's influence function if Q is a table of states
    # The missing-outcome bounds impute outcomes that Q was not fitted on. Those episodes get their influence instead.
    imputed = np.isnan(inputs.fit.on_demand.data.decisions.totals[inputs.fit.observed])
    return Scores(np.where(imputed, influence, values), _model_based("fitted Q", _FITTED_Q), influence)


def _reduced_dr(reduce: Callable[[Floats, float], Floats], verb: str, inputs: EstimatorInput) -> Scores:
    """Score by `dr` with the target's Q, after `reduce` has cut down the large weights. `verb` says how it does so."""
    data, target = inputs.data.decisions, inputs.decision_target
    scores, threshold, removed = direct.reduced_weight_scores(data, target, _target_q(inputs), reduce)
    if removed <= TUNING.max_weight_removed:
        return Scores(scores, Method(f"doubly robust, with almost no weight {verb}"))
    description = f"doubly robust, with weights above {threshold:g} {verb} ({removed:.0%} of their sum)"
    return Scores(scores, Method(description, model_based=True, diagnostics=(_FITTED_Q,)))


ESTIMATORS: Mapping[str, Estimator] = {
    "auto": Estimator(_auto, _auto_for_partitions),
    "dr": _DR,
    "snmm": _needing_decisions(_snmm),
    "dm": _needing_decisions(_dm),
    "tis": from_arrays(weighting.tis_scores, "trajectory importance sampling", per_episode=True),
    "pdis": from_arrays(weighting.pdis_scores, "per-decision importance sampling", per_episode=True),
    "sntis": from_arrays(weighting.sntis_scores, "self-normalized trajectory importance sampling", per_episode=False),
    "snpdis": Estimator(_snpdis),
    "sndr": _needing_decisions(from_arrays(weighting.sndr_scores, "self-normalized doubly robust", False).score),
    "switch-dr": _needing_decisions(partial(_reduced_dr, direct.switch_weights, "dropped")),
    "shrinkage-dr": _needing_decisions(partial(_reduced_dr, direct.shrink_weights, "shrunk")),
    "mis": Estimator(_mis),
    "mdr": _needing_decisions(_mdr),
}


def resolve_estimator(name: str) -> str:
    """Return the registry's spelling of an estimator's name, or raise `LogError`."""
    spelling = str(name).strip().lower().replace("_", "-")
    if spelling not in ESTIMATORS:
        raise LogError(f"There is no estimator {shown(name)}. Choose from: {', '.join(ESTIMATORS)}.")
    return spelling
