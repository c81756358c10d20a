"""How many episodes, reviews and how much money a trial needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import InputError, gathered_warnings, listed, warn
from ope.models.shadow import wants_shadow
from ope.policy import Policy, checked_probabilities
from policies.planning.coin import Coin
from policies.planning.design import VarianceModel
from policies.planning.plan import Plan

Simulator = Callable[[int, int, Policy | None], ope.Log]  # episodes, seed, and the coin if not its usual one

_EVEN_SPLIT = 4.0  # the variance of its difference, over that of one outcome
_PILOT, _SIZES, _EPISODES_SIMULATED = 2280, (300, 20_000), 9000


@dataclass(frozen=True)
class BaseRates:
    """Enough to size a trial of reviewing every decision, with no pilot."""

    success: float
    decisions: float  # eligible ones per episode
    objections: float = 1.0  # the share that the reviewer does not approve; 1 if there will be no shadow verdicts
    propensity: float = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Sizing(Result):
    """One row per candidate: the `episodes` that show its gain, and the `reviews` and `cost` of so long a trial."""

    coin: Coin | None = None  # the best one, if it was asked for
    baseline_value: float = math.nan

    _plotted = ("policy", "episodes", "Episodes needed")
    _headline = (
        "policy",
        "episodes",
        "reviews",
        "cost",
        "episodes_to_select",
        "episodes_before",
        "rare_power",
        "rare_episodes",
    )
    _decimals = 2


@dataclass(frozen=True)
class _Measured:
    variances: Floats  # by candidate: of its gain, times the episodes
    reviews: float  # per episode of the trial
    spread: float  # the outcome's variance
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
) -> Sizing:
    """Size a trial in which each of the plan's candidates, if it gains `effect`, has an interval above 0 with `power`.

    `source` is a pilot log, base rates, or a function that simulates a trial. `rare` is the rate of an event whose
    halving should be seen too. With a `floor`, the coin is designed for these candidates, and gives each arm at
    least that chance.
    """
    source = source.settled() if isinstance(source, ope.Log) else source
    from scipy.special import ndtr, ndtri

    _require(0 < effect < math.inf, "effect", effect, "above 0")
    _require(0.05 < power < 1, "power", power, "between 0.05 and 1")
    _require(rare is None or 0 < rare < 1, "rare", rare, "a rate between 0 and 1")
    _require(
        0 <= min(episode_cost, review_cost) <= episode_cost + review_cost < math.inf,
        "a cost",
        (episode_cost, review_cost),
        "0 or more",
    )

    def needed(variances: Floats, gain: float = effect, tests: int = 1) -> Floats:
        return np.ceil(variances * ((ndtri(1 - 0.025 / tests) + ndtri(power)) / gain) ** 2)

    before, found, coin, method = _measure(source, plan, needed, floor)
    episodes, terms = needed(found.variances), plan.terms
    tests = len(plan.candidates) * (1 + len(terms.vetoes) + (terms.least_completion is not None))
    table: dict[str, Any] = {
        "policy": list(plan.candidates),
        "episodes": episodes,
        "reviews": np.ceil(episodes * found.reviews),
    }
    table |= {
        "cost": episodes * episode_cost + table["reviews"] * review_cost if episode_cost or review_cost else np.nan
    }
    table |= {"episodes_to_select": np.ceil(needed(found.variances, tests=tests) / (1 - terms.holdout))}
    table |= {"episodes_before": needed(before.variances) if coin else np.nan}
    notes = [
        f"A candidate that gains {effect:g} has its 95% interval above 0 with chance {power:g}, by {terms.estimator}. "
        f"{method} episodes_to_select allows for the plan's holdout, and its family of {tests}."
    ]
    if rare is not None:
        # Such events gather where the coin matters, so they are seen no better than in an even A/B test.
        variances = np.maximum(found.variances / found.spread, _EVEN_SPLIT) * 0.75 * rare * (1 - 0.75 * rare)
        table |= {"rare_power": ndtr(rare / 2 / np.sqrt(variances / episodes) - ndtri(0.975))}
        table |= {"rare_episodes": needed(variances, rare / 2)}
        notes.append(f"rare_power is the chance, at that size, of showing that an event of rate {rare:g} is halved.")
    if coin:
        notes.append(f"episodes_before is for the old coin. The new one's chances, control first, are {coin}.")
    frame = pd.DataFrame(table)
    if len(unknown := frame.loc[~(frame["episodes"] > 0), "policy"]):
        warn(
            Code.CANNOT_SIZE,
            f"Too little tells {listed(unknown)} from the baseline to size a trial. Use a larger pilot.",
        )
        frame.loc[unknown.index, frame.columns[1:]] = np.nan
    return Sizing(frame, tuple(notes), coin, found.baseline_value)


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise InputError(f"{name} is {value}, but must be {wanted}.")


def _measure(
    source: ope.Log | Simulator | BaseRates, plan: Plan, needed: Callable[[Floats], Floats], floor: float | None
) -> tuple[_Measured, _Measured, Coin | None, str]:
    """Under the present coin, and the one that will be used; the designed coin, if any; and the method in words."""
    if isinstance(source, BaseRates):
        compared = [*map(str, plan.candidates.values()), str(plan.baseline)]
        if floor is not None or plan.coin or compared != ["always", "never"]:
            raise InputError(
                "Base rates can size only 'always' against 'never', with one coin. Use a pilot or a world."
            )
        found = _from_rates(source)
        return found, found, None, "Base rates leave out what features explain, so this errs high."

    if not isinstance(source, ope.Log):
        coin = None if floor is None else _variance_model(source(_PILOT, 0, None), plan).best_coin(floor)
        before = _simulated(source, plan, needed, plan.coin)
        found = _simulated(source, plan, needed, coin) if coin else before
        return before, found, coin, "Variances come from simulated trials."

    method = f"Variances are scaled from the pilot's {source.n_episodes:,} episodes, at as many runs per task."
    if floor is None and plan.coin is None:
        found = _from_log(source, plan, plan.terms.cluster)
        return found, found, None, method
    model = _variance_model(source, plan)
    coin = None if floor is None else model.best_coin(floor)
    measured = _from_log(source, plan, plan.terms.cluster)
    logged = model.variances(model.mean_chances(source.propensity[source.eligible]))

    def under(other: Coin) -> _Measured:
        chances = model.mean_chances(checked_probabilities(other, model.features, model.n_arms))
        with np.errstate(invalid="ignore"):
            variances = measured.variances * (model.variances(chances) / logged)
        return replace(measured, variances=variances, reviews=float(model.rows_per_episode @ (1 - chances[:, 0])))

    before = under(plan.coin) if plan.coin else measured
    return before, under(coin) if coin else before, coin, method


def _variance_model(pilot: ope.Log, plan: Plan) -> VarianceModel:
    terms = plan.terms
    return VarianceModel(pilot, [*plan.candidates.values()], plan.baseline, terms.estimator, wants_shadow(terms.shadow))


def _from_rates(rates: BaseRates) -> _Measured:
    for name in ("success", "propensity"):
        _require(0 < getattr(rates, name) < 1, name, getattr(rates, name), "between 0 and 1")
    _require(0 < rates.objections <= 1, "objections", rates.objections, "above 0 and at most 1")
    _require(0 < rates.decisions < math.inf, "decisions", rates.decisions, "above 0")
    spread, p = rates.success * (1 - rates.success), rates.propensity
    variance = spread * rates.decisions * rates.objections / (p * (1 - p))
    return _Measured(np.array([variance]), rates.decisions * p, spread, rates.success)


def _from_log(log: ope.Log, plan: Plan, cluster: str | None) -> _Measured:
    terms = plan.terms
    table = ope.evaluate(
        log, plan.candidates, baseline=plan.baseline, estimator=terms.estimator, cluster=cluster, shadow=terms.shadow
    ).to_frame()
    return _Measured(
        variances=(table["se"] ** 2 * log.n_episodes).to_numpy(),
        reviews=float((log.arm > 0).sum() / log.n_episodes),
        spread=float(np.nanvar(log.outcomes(log.outcome_name()))),
        baseline_value=float((table["value"] - table["gain"]).mean()),
    )


def _simulated(simulate: Simulator, plan: Plan, needed: Callable[[Floats], Floats], coin: Coin | None) -> _Measured:
    """Variance does not fall quite in step with the episodes, so it is measured again near the size needed."""
    with gathered_warnings(pass_on=False):
        first = _from_log(simulate(_PILOT, 0, coin), plan, "episode")
        size = int(np.clip(np.nan_to_num(pd.Series(needed(first.variances)).median(), nan=_PILOT), *_SIZES))
        seeds = range(1, 1 + min(math.ceil(_EPISODES_SIMULATED / size), 12))
        trials = pd.DataFrame(vars(_from_log(simulate(size, seed, coin), plan, "episode")) for seed in seeds)
    variances = pd.DataFrame(trials.pop("variances").tolist()).mean().to_numpy()
    return _Measured(variances, **trials.mean().to_dict())
