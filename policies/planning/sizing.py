"""`size_trial`: the episodes, reviews and money that a trial needs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import InputError, gathered_warnings, listed, warn
from ope.files.names import as_names
from ope.log.outcomes import Outcome
from ope.policy import Policy, checked_probabilities
from policies.planning.logging_policy import LoggingPolicy
from policies.planning.plan import Plan
from policies.planning.propensities import VarianceModel

Simulator = Callable[[int, int, Policy | None], ope.Log]  # takes episodes, a seed, and a logging policy or None

_AB_VARIANCE = 4.0  # an even A/B test's variance, times its episodes, as a multiple of the outcome's variance
_PILOT_EPISODES, _SIZE_RANGE, _SIMULATED_EPISODES = 2280, (300, 20_000), 9000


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


@dataclass(frozen=True, eq=False, repr=False)
class Sizing(Result):
    """The result of `size_trial`.

    Attributes:
        table: One row per candidate. It has the `episodes` needed to show the candidate's gain, and the `reviews` and
            `cost` of a trial of that size. `episodes_to_select` also allows for the plan's holdout and its number of
            tests. `better` gives the outcome's direction.
        notes: Sentences that explain the table.
        coin: The logging policy that was designed for the candidates, or None if no `floor` was given.
        baseline_value: The baseline's estimated mean outcome.
    """

    coin: LoggingPolicy | None
    baseline_value: float

    _plotted = ("policy", "episodes", "Episodes needed")
    _headline = (
        *("policy", "episodes", "reviews", "cost"),
        *("episodes_to_select", "episodes_before", "rare_power", "rare_episodes"),
    )
    _decimals = 2


@dataclass(frozen=True)
class _Measurement:
    """What a trial would look like under one logging policy."""

    variances: Floats  # [candidates]: the variance of each gain, times the number of episodes
    reviews: float  # per episode of the trial
    outcome_variance: float
    baseline_value: float


def size_trial(
    source: ope.Log | Simulator | BaseRates,
    plan: Plan,
    effect: float,
    *,
    power: float = 0.8,
    episode_cost: float = 0.0,
    review_cost: float = 0.0,
    rare: float | None = None,
    floor: float | None = None,
    lower_is_better: Iterable[str] = (),
) -> Sizing:
    """Find how many episodes a trial needs to show that a candidate improves the primary outcome by `effect`.

    Args:
        source: Where variances come from: a pilot log, `BaseRates`, or a function that simulates a trial. The function
            takes a number of episodes, a seed and a logging policy (None for its usual one), and returns a log.
        plan: The plan whose candidates are to be compared with its baseline.
        effect: The size of the improvement to detect. It is above 0 whichever direction is better.
        power: The probability that the 95% interval of such a candidate shows an improvement.
        episode_cost: The price of running one episode, for the `cost` column.
        review_cost: The price of one review, in the same currency.
        rare: The rate of a rare event. This adds `rare_power` and `rare_episodes`, for showing that it is halved.
        floor: If given, a logging policy is designed for the candidates, with every propensity at least this.
        lower_is_better: Outcomes for which a fall is an improvement, besides those that a pilot declares.

    Returns:
        A `Sizing` with one row per candidate.

    Examples:
        >>> import pathlib, policies
        >>> _ = pathlib.Path("plan.toml").write_text('candidates = { always = "always" }')
        >>> rates = policies.BaseRates(success=0.5, decisions=1)
        >>> sizing = policies.size_trial(rates, policies.read_plan("plan.toml"), effect=0.05)
        >>> int(sizing.to_frame().loc[0, "episodes"])
        3140
    """
    from scipy.special import ndtr, ndtri

    _require(0 < effect < math.inf, "effect", effect, "above 0")
    _require(0.05 < power < 1, "power", power, "between 0.05 and 1")
    _require(rare is None or 0 < rare < 1, "rare", rare, "a rate between 0 and 1")
    _require(0 <= episode_cost < math.inf, "episode_cost", episode_cost, "0 or more")
    _require(0 <= review_cost < math.inf, "review_cost", review_cost, "0 or more")

    def episodes_needed(variances: Floats, gain: float = effect, tests: int = 1) -> Floats:
        return np.ceil(variances * ((ndtri(1 - 0.025 / tests) + ndtri(power)) / gain) ** 2)

    terms, lower, design = plan.terms, as_names(lower_is_better), None
    if isinstance(source, BaseRates):
        _require(set(lower) <= {"outcome"}, "lower_is_better", lower, "'outcome', the only result of base rates")
        outcome = Outcome("outcome", bool(lower))
        before = after = _from_rates(source, plan, floor)
        method = "Base rates ignore what features explain, so this is an overestimate."
    else:
        pilot = source.settled() if isinstance(source, ope.Log) else source(_PILOT_EPISODES, 0, None)
        outcome = Outcome.of(pilot, pilot.outcome_name(), lower)
        if isinstance(source, ope.Log):
            before, after, design = _from_pilot(pilot, plan, floor)
            method = f"Variances are scaled from the pilot's {pilot.n_episodes:,} episodes, at as many runs per task."
        else:
            design = None if floor is None else VarianceModel(pilot, plan).best_design(floor)
            before = _from_simulations(source, pilot, plan, episodes_needed, plan.coin)
            after = _from_simulations(source, pilot, plan, episodes_needed, design) if design else before
            method = "Variances come from simulated trials."

    episodes = episodes_needed(after.variances)
    reviews = np.ceil(episodes * after.reviews)
    tests = len(plan.candidates) * (1 + len(terms.vetoes) + (terms.least_completion is not None))
    table = pd.DataFrame({"policy": list(plan.candidates), "episodes": episodes, "reviews": reviews})
    table["cost"] = episodes * episode_cost + reviews * review_cost if episode_cost or review_cost else np.nan
    table["episodes_to_select"] = np.ceil(episodes_needed(after.variances, tests=tests) / (1 - terms.holdout))
    table["episodes_before"] = episodes_needed(before.variances) if design else np.nan
    notes = [
        f"If a candidate improves {outcome.name} by {effect:g}, its 95% interval by {terms.estimator} shows an "
        f"improvement with probability {power:g}. {method} episodes_to_select also allows for the plan's holdout, and "
        f"for its number of tests ({tests})."
    ]
    if rare is not None:
        # Rare events cluster at the decisions where a review matters, so no design measures them better than an even
        # A/B test. The mean rate of a group at `rare` and one at half of it is 0.75 * rare.
        inflation = np.maximum(after.variances / after.outcome_variance, _AB_VARIANCE)
        variances = inflation * 0.75 * rare * (1 - 0.75 * rare)
        table["rare_power"] = ndtr(rare / 2 / np.sqrt(variances / episodes) - ndtri(0.975))
        table["rare_episodes"] = episodes_needed(variances, rare / 2)
        notes.append(f"rare_power is the power, at that size, to show that an event of rate {rare:g} is halved.")
    if design:
        notes.append(f"episodes_before is for the old propensities. The new ones, control first, are {design}.")
    if (unknown := ~(table["episodes"] > 0)).any():
        names = listed(table.loc[unknown, "policy"])
        warn(Code.CANNOT_SIZE, f"Too few episodes tell {names} from the baseline to size a trial. Use a larger pilot.")
        table.loc[unknown, table.columns[1:]] = np.nan
    return Sizing(table.assign(better=outcome.better), (*notes, outcome.direction_note), design, after.baseline_value)


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise InputError(f"{name} is {value}, but must be {wanted}.")


def _from_rates(rates: BaseRates, plan: Plan, floor: float | None) -> _Measurement:
    """Compute the variance of "always" against "never" by formula."""
    compared = [*map(str, plan.candidates.values()), str(plan.baseline)]
    if floor is not None or plan.coin or compared != ["always", "never"]:
        raise InputError("Base rates size only 'always' against 'never', at one propensity. Use a pilot or a world.")
    success, propensity = rates.success, rates.propensity
    _require(0 < success < 1, "success", success, "between 0 and 1")
    _require(0 < propensity < 1, "propensity", propensity, "between 0 and 1")
    _require(0 < rates.objections <= 1, "objections", rates.objections, "above 0 and at most 1")
    _require(0 < rates.decisions < math.inf, "decisions", rates.decisions, "above 0")
    outcome_variance = success * (1 - success)
    variance = outcome_variance * rates.decisions * rates.objections / (propensity * (1 - propensity))
    return _Measurement(np.array([variance]), rates.decisions * propensity, outcome_variance, success)


def _from_pilot(
    pilot: ope.Log, plan: Plan, floor: float | None
) -> tuple[_Measurement, _Measurement, LoggingPolicy | None]:
    """Return `(before, after, design)`, where `design` is the new logging policy, or None without a `floor`.

    `before` is for the plan's logging policy, or else the pilot's. `after` is for the design, if there is one.
    """
    measured = _measure(pilot, plan, plan.terms.cluster)
    if floor is None and plan.coin is None:
        return measured, measured, None
    model = VarianceModel(pilot, plan)
    design = None if floor is None else model.best_design(floor)
    as_logged = model.variances(model.mean_by_pattern(pilot.propensity[pilot.eligible]))

    def rescale(other: LoggingPolicy) -> _Measurement:
        propensities = model.mean_by_pattern(checked_probabilities(other, model.features, model.n_arms))
        with np.errstate(invalid="ignore"):
            variances = measured.variances * (model.variances(propensities) / as_logged)
        return replace(measured, variances=variances, reviews=float(model.rows_per_episode @ (1 - propensities[:, 0])))

    before = rescale(plan.coin) if plan.coin else measured
    return before, rescale(design) if design else before, design


def _from_simulations(
    simulate: Simulator, pilot: ope.Log, plan: Plan, size_for: Callable[[Floats], Floats], design: Policy | None
) -> _Measurement:
    """Average over simulated trials of about the size needed, since variance is not exactly inverse to the size."""
    with gathered_warnings(pass_on=False):
        first = _measure(simulate(_PILOT_EPISODES, 0, design) if design else pilot, plan, "episode")
        typical = pd.Series(size_for(first.variances)).median()
        size = int(np.clip(np.nan_to_num(typical, nan=_PILOT_EPISODES), *_SIZE_RANGE))
        seeds = range(1, 1 + min(math.ceil(_SIMULATED_EPISODES / size), 12))
        trials = pd.DataFrame(vars(_measure(simulate(size, seed, design), plan, "episode")) for seed in seeds)
    variances = pd.DataFrame(trials.pop("variances").tolist()).mean().to_numpy()
    return _Measurement(variances, **trials.mean().to_dict())


def _measure(log: ope.Log, plan: Plan, cluster: str | None) -> _Measurement:
    """Evaluate the plan's candidates on one log, and scale their variances to a single episode."""
    table = plan.evaluate(log, plan.candidates, cluster=cluster, shadow=plan.terms.shadow).table
    return _Measurement(
        variances=(table["se"] ** 2 * log.n_episodes).to_numpy(),
        reviews=float((log.arm > 0).sum() / log.n_episodes),
        outcome_variance=float(np.nanvar(log.outcomes(log.outcome_name()))),
        baseline_value=float((table["value"] - table["gain"]).mean()),
    )
