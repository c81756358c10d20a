"""The variance of each gain under per-call randomization, from base rates, a pilot or simulated trials."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import ope
from ope.arrays import Floats
from ope.errors import InputError, gathered_warnings
from ope.inference.clusters import Clusters
from ope.policy import Policy, checked_probabilities
from policies.planning.logging_policy import LoggingPolicy
from policies.planning.plan import Plan
from policies.planning.propensities import VarianceModel
from policies.planning.redrawing import as_per_call

Simulator = Callable[[int, int, Policy | None], ope.Log]  # takes episodes, a seed, and a logging policy or None

PILOT_EPISODES = 2280
_SIZE_RANGE, _SIMULATED_EPISODES = (300, 20_000), 9000


@dataclass(frozen=True)
class BaseRates:
    """Rough rates that are enough to size a trial of "always" against "never", without a pilot.

    Attributes:
        success: The share of episodes whose outcome is 1.
        decisions: The mean number of eligible decisions per episode.
        objections: The share of calls that the reviewer does not approve. Leave it at 1 if the trial will have no
            shadow verdicts.
        propensity: The probability of a review at each eligible decision.
    """

    success: float
    decisions: float
    objections: float = 1.0
    propensity: float = 0.5


@dataclass(frozen=True)
class Measurement:
    """What a trial would look like under one logging policy."""

    variances: Floats  # [candidates]: the variance of each gain, times the number of episodes
    reviews: float  # per episode of the trial
    outcome_variance: float
    baseline_value: float


def require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise InputError(f"{name} is {value}, but must be {wanted}.")


def from_rates(rates: BaseRates, plan: Plan, floor: float | None) -> Measurement:
    """Compute the variance of "always" against "never" by formula."""
    compared = [*map(str, plan.candidates.values()), str(plan.baseline)]
    if floor is not None or plan.coin or plan.design or compared != ["always", "never"]:
        raise InputError("Base rates size only 'always' against 'never', at one propensity. Use a pilot or a world.")
    success, propensity = rates.success, rates.propensity
    require(0 < success < 1, "success", success, "between 0 and 1")
    require(0 < propensity < 1, "propensity", propensity, "between 0 and 1")
    require(0 < rates.objections <= 1, "objections", rates.objections, "above 0 and at most 1")
    require(0 < rates.decisions < math.inf, "decisions", rates.decisions, "above 0")
    outcome_variance = success * (1 - success)
    variance = outcome_variance * rates.decisions * rates.objections / (propensity * (1 - propensity))
    return Measurement(np.array([variance]), rates.decisions * propensity, outcome_variance, success)


def from_pilot(
    pilot: ope.Log, plan: Plan, floor: float | None
) -> tuple[Measurement, Measurement, LoggingPolicy | None]:
    """Return `(before, after, optimized)`, where `optimized` is a new logging policy, or None without a `floor`.

    `before` is for the plan's logging policy, or else the pilot's. `after` is for the new one, if there is one.
    """
    if pilot.regimes is None:
        measured = measure(pilot, plan, plan.terms.cluster)
    else:
        # Redrawn arms have no effect, so only the pilot as it ran shows the values and how gains vary by cluster.
        as_run, spread = measure(pilot, plan, "episode"), between_clusters(pilot, plan)
        pilot = as_per_call(pilot)
        measured = measure(pilot, plan, "episode")
        measured = replace(measured, variances=measured.variances + spread, baseline_value=as_run.baseline_value)
    if floor is None and plan.coin is None:
        return measured, measured, None
    model = VarianceModel(pilot, plan)
    optimized = None if floor is None else model.best_design(floor)
    as_logged = model.variances(model.mean_by_pattern(pilot.propensity[pilot.eligible]))

    def rescale(other: LoggingPolicy) -> Measurement:
        propensities = model.mean_by_pattern(checked_probabilities(other, model.features, model.arms))
        with np.errstate(invalid="ignore"):
            variances = measured.variances * (model.variances(propensities) / as_logged)
        return replace(measured, variances=variances, reviews=float(model.rows_per_episode @ (1 - propensities[:, 0])))

    before = rescale(plan.coin) if plan.coin else measured
    return before, rescale(optimized) if optimized else before, optimized


def from_simulations(
    simulate: Simulator, pilot: ope.Log, plan: Plan, size_for: Callable[[Floats], Floats], logging_policy: Policy | None
) -> Measurement:
    """Average over simulated trials of about the size needed, since variance is not exactly inverse to the size."""
    with gathered_warnings(pass_on=False):
        first = measure(simulate(PILOT_EPISODES, 0, logging_policy) if logging_policy else pilot, plan, "episode")
        typical = pd.Series(size_for(first.variances)).median()
        size = int(np.clip(np.nan_to_num(typical, nan=PILOT_EPISODES), *_SIZE_RANGE))
        seeds = range(1, 1 + min(math.ceil(_SIMULATED_EPISODES / size), 12))
        trials = pd.DataFrame(vars(measure(simulate(size, seed, logging_policy), plan, "episode")) for seed in seeds)
    variances = pd.DataFrame(trials.pop("variances").tolist()).mean().to_numpy()
    return Measurement(variances, **trials.mean().to_dict())


def measure(log: ope.Log, plan: Plan, cluster: str | None) -> Measurement:
    """Evaluate the plan's candidates on one log, and scale their variances to a single episode."""
    table = plan.evaluate(log, plan.candidates, cluster=cluster, shadow=plan.terms.shadow).table
    return Measurement(
        variances=(table["se"] ** 2 * log.n_episodes).to_numpy(),
        reviews=float((log.arm > 0).sum() / log.n_episodes),
        outcome_variance=float(np.nanvar(log.outcomes(log.outcome_name()))),
        baseline_value=float((table["value"] - table["gain"]).mean()),
    )


def between_clusters(pilot: ope.Log, plan: Plan) -> Floats:
    """Return the variance that clusters add when a gain differs among them, shape [candidates]. No design removes it.

    It is taken to be 0 unless it is over twice its own standard error.
    """
    if (clusters := Clusters.of(pilot, plan.terms.cluster)).by == "episode":
        return np.zeros(len(plan.candidates))
    clustered, plain = (measure(pilot, plan, by).variances for by in (clusters.by, "episode"))
    return np.where(clustered > plain * (1 + 2 * math.sqrt(2 / clusters.count)), clustered - plain, 0.0)
