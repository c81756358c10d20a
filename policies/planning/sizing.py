"""`size_trial`: the episodes, reviews and money that a trial needs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import InputError, gathered_warnings, listed, warn
from ope.files.names import as_names
from ope.log.outcomes import Outcome
from policies.planning.design import Design
from policies.planning.forecasts import (
    PER_CALL,
    SE_EPISODES,
    Forecast,
    PilotForecasts,
    forecasts_from_rates,
    why_not_compared,
)
from policies.planning.logging_policy import LoggingPolicy
from policies.planning.per_call import (
    PILOT_EPISODES,
    BaseRates,
    Measurement,
    Simulator,
    from_pilot,
    from_rates,
    from_simulations,
    measure,
    require,
)
from policies.planning.plan import Plan
from policies.planning.propensities import VarianceModel
from policies.planning.recommending import COLUMNS, Prices, by_design, compare, explain

_AB_VARIANCE = 4.0  # an even A/B test's variance, times its episodes, as a multiple of the outcome's variance


@dataclass(frozen=True, eq=False, repr=False)
class Sizing(Result):
    """The result of `size_trial`.

    Attributes:
        table: One row per candidate. It has the `episodes` needed to show the candidate's gain, and the `reviews` and
            `cost` of a trial of that size. `episodes_to_select` also allows for the plan's holdout and its number of
            tests. `better` gives the outcome's direction. The table is for the plan's regimes if it has any, and
            otherwise for per-call randomization. Its `reviews` and `cost` leave out shadow reviews.
        notes: Sentences that explain the table.
        coin: The logging policy that was designed for the candidates, or None if no `floor` was given.
        baseline_value: The baseline's estimated mean outcome.
        designs: The comparison of per-call randomization, regimes, a split test and branches, for each `design`,
            with or without `shadow` verdicts, and each `policy`. `se` is the standard error of that policy's gain at
            1,000 episodes. The other columns describe a whole trial that is large enough for every candidate:
            `episodes`, `reviews`, `shadow_reviews`, `cost`, `episodes_to_select`, whether its rows would be `trusted`
            (if not, `note` says why), and whether it is `recommended`. It is empty if a note says so.
        design: The regimes that are recommended, or None if per-call randomization is.
    """

    coin: LoggingPolicy | None
    baseline_value: float
    designs: pd.DataFrame
    design: Design | None

    _plotted = ("policy", "episodes", "Episodes needed")
    _headline = (
        *("policy", "episodes", "reviews", "cost"),
        *("episodes_to_select", "episodes_before", "rare_power", "rare_episodes"),
    )
    _decimals = 2

    def _summaries(self) -> list[pd.DataFrame]:
        if self.designs.empty:
            return super()._summaries()
        rows = by_design(self.designs).drop(columns=["note", "episodes_to_select"])
        rows["se"] = [None if np.isnan(se) else f"{se:#.3g}" for se in rows["se"]]  # whatever the outcome's units
        return [*super()._summaries(), rows.dropna(axis=1, how="all")]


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

    It also predicts the error and the cost of per-call randomization, of regimes, of a split test and of branches, and
    recommends one of the first three. A pilot may have used any of them.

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
        A `Sizing` with one row per candidate, and with the comparison in its `designs`.

    Examples:
        >>> import pathlib, policies
        >>> _ = pathlib.Path("plan.toml").write_text('candidates = { always = "always" }')
        >>> rates = policies.BaseRates(success=0.5, decisions=1)
        >>> sizing = policies.size_trial(rates, policies.read_plan("plan.toml"), effect=0.05)
        >>> int(sizing.to_frame().loc[0, "episodes"])
        3140
    """
    from scipy.special import ndtr, ndtri

    require(0 < effect < math.inf, "effect", effect, "above 0")
    require(0.05 < power < 1, "power", power, "between 0.05 and 1")
    require(rare is None or 0 < rare < 1, "rare", rare, "a rate between 0 and 1")
    require(0 <= episode_cost < math.inf, "episode_cost", episode_cost, "0 or more")
    require(0 <= review_cost < math.inf, "review_cost", review_cost, "0 or more")

    if floor is not None and plan.design is not None:
        raise InputError("The plan has regimes, so it has no propensities to design. Leave out --optimize (floor).")

    def episodes_needed(variances: Floats, gain: float = effect, tests: int = 1) -> Floats:
        return np.ceil(variances * ((ndtri(1 - 0.025 / tests) + ndtri(power)) / gain) ** 2)

    terms, lower, coin, prices = plan.terms, as_names(lower_is_better), None, Prices(episode_cost, review_cost)
    if isinstance(source, BaseRates):
        require(set(lower) <= {"outcome"}, "lower_is_better", lower, "'outcome', the only result of base rates")
        outcome = Outcome("outcome", bool(lower))
        before = after = from_rates(source, plan, floor)
        forecasts = [] if why_not_compared(plan) else forecasts_from_rates(source, plan)
        method = "Base rates ignore what features explain, so this is an overestimate."
    else:
        pilot = source.settled() if isinstance(source, ope.Log) else source(PILOT_EPISODES, 0, None)
        outcome = Outcome.of(pilot, pilot.outcome_name(), lower)
        before, after, coin, forecasts = _predict(source, pilot, plan, floor, episodes_needed)
        method = "Variances come from simulated trials."
        if isinstance(source, ope.Log):
            method = f"Variances are scaled from the pilot's {pilot.n_episodes:,} episodes, at as many runs per task."
    if plan.design is not None:
        own = next(each for each in forecasts if each.design is plan.design)
        after = replace(after, variances=own.variances, reviews=own.reviews)

    episodes = episodes_needed(after.variances)
    reviews = np.ceil(episodes * after.reviews)
    tests = len(plan.candidates) * (1 + len(terms.vetoes) + (terms.least_completion is not None))
    table = pd.DataFrame({"policy": list(plan.candidates), "episodes": episodes, "reviews": reviews})
    table["cost"] = prices.of(episodes, reviews)
    table["episodes_to_select"] = np.ceil(episodes_needed(after.variances, tests=tests) / (1 - terms.holdout))
    table["episodes_before"] = episodes_needed(before.variances) if coin else np.nan
    sized = "the plan's regimes" if plan.design else "per-call randomization"
    notes = [
        f"With {sized}, as in the first table, if a candidate improves {outcome.name} by {effect:g}, its 95% interval "
        f"by {terms.estimator} shows an improvement with probability {power:g}. {method} episodes_to_select also "
        f"allows for the plan's holdout, and for its number of tests ({tests})."
    ]
    if rare is not None:
        # Rare events cluster at the decisions where a review matters, so no design measures them better than an even
        # A/B test. The mean rate of a group at `rare` and one at half of it is 0.75 * rare.
        inflation = np.maximum(after.variances / after.outcome_variance, _AB_VARIANCE)
        variances = inflation * 0.75 * rare * (1 - 0.75 * rare)
        table["rare_power"] = ndtr(rare / 2 / np.sqrt(variances / episodes) - ndtri(0.975))
        table["rare_episodes"] = episodes_needed(variances, rare / 2)
        notes.append(f"rare_power is the power, at that size, to show that an event of rate {rare:g} is halved.")
    if coin:
        notes.append(f"episodes_before is for the old propensities. The new ones, control first, are {coin}.")
    if (unknown := ~(table["episodes"] > 0)).any():
        names = listed(table.loc[unknown, "policy"])
        fix = "Use a larger pilot" + (", or give it a regime of its own." if plan.design else ".")
        warn(Code.CANNOT_SIZE, f"Too few episodes tell {names} from the baseline to size a trial. {fix}")
        table.loc[unknown, table.columns[1:]] = np.nan

    if any((each.variances > 0).any() for each in forecasts):
        to_select = partial(episodes_needed, tests=tests)
        designs, chosen = compare(forecasts, list(plan.candidates), episodes_needed, to_select, terms.holdout, prices)
        design, advice = chosen.design, explain(designs)
    else:
        designs, design = pd.DataFrame(columns=list(COLUMNS)), None
        advice = [f"Designs are not compared, because {why_not_compared(plan) or 'no candidate could be sized'}."]
    notes += [outcome.direction_note, *advice]
    return Sizing(table.assign(better=outcome.better), tuple(notes), coin, after.baseline_value, designs, design)


def _predict(
    source: ope.Log | Simulator, pilot: ope.Log, plan: Plan, floor: float | None, size_for: Callable[[Floats], Floats]
) -> tuple[Measurement, Measurement, LoggingPolicy | None, list[Forecast]]:
    """Return the three results of `from_pilot`, from a pilot or a simulator, and then a forecast of each design."""
    if isinstance(source, ope.Log):
        before, after, coin = from_pilot(pilot, plan, floor)
    else:
        plan = plan.with_terms(cluster="episode")  # a world's tasks are fixed
        coin = None if floor is None else VarianceModel(pilot, plan).best_design(floor)
        before = from_simulations(source, pilot, plan, size_for, plan.coin)
        after = from_simulations(source, pilot, plan, size_for, coin) if coin else before
    if why_not_compared(plan):
        return before, after, coin, []

    plan = replace(plan, coin=coin or plan.coin)
    with gathered_warnings(pass_on=False):  # they would repeat those above, or be about designs that were not run
        predicted, unshadowed = PilotForecasts(pilot, plan), plan.with_terms(shadow="off")
        forecasts = predicted.of(predicted.has_verdicts, after)
        if isinstance(source, ope.Log):
            if predicted.has_verdicts:
                forecasts += predicted.of(False, from_pilot(pilot, unshadowed, None)[1])
        else:
            if predicted.has_verdicts:
                log = source(PILOT_EPISODES, 0, plan.coin) if plan.coin else pilot
                forecasts += predicted.of(False, measure(log, unshadowed, "episode"))
            forecasts = _with_measured_se(forecasts, source, plan)
    return before, after, coin, forecasts


def _with_measured_se(forecasts: list[Forecast], simulate: Simulator, plan: Plan) -> list[Forecast]:
    """Measure the errors of per-call randomization at the size for which they are shown.

    `auto` relies less on its model in a larger trial, so on long episodes they cannot be scaled from another size.
    """
    logs = [simulate(SE_EPISODES, seed, plan.coin) for seed in (1, 2)]

    def measured(forecast: Forecast) -> Forecast:
        analysis = plan if forecast.shadow else plan.with_terms(shadow="off")
        variances = pd.DataFrame([measure(log, analysis, "episode").variances for log in logs]).mean().to_numpy()
        return replace(forecast, measured_se=np.sqrt(variances / SE_EPISODES))

    return [measured(each) if each.name == PER_CALL else each for each in forecasts]
