"""The analysis behind a report: effects, policy gains, a learned router, and the choice of the best policy."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

import ope
import policies
from ope.diagnostics import Code, Severity, unreliable
from ope.errors import gathered_warnings, warn
from ope.log.outcomes import Outcome
from ope.policy import Never, Policy
from ope.prices import check_cost
from policies.learning.cross_fitting import CrossFitting
from policies.learning.objective import Objective
from policies.learning.training import summarize_held_out, train_router
from policies.planning.design import split_test
from policies.rules.rule import RandomRule

ROUTER = "learned router"
UNSUPPORTED = frozenset({Code.POLICY_UNSUPPORTED, Code.BASELINE_UNSUPPORTED})  # no regime acts as one of them would
_MAX_GROUPS = 30
_MAX_FIXED_ARMS = 50
_HOLDOUT = 0.5
_CROSS_CHECKS = ("auto", "dr", "snmm", "sntis")
_REGIME_CROSS_CHECKS = ("dr", "sntis")  # there, auto is dr, and snmm does not apply
_CROSS_CHECK_COLUMNS = ["policy", "estimator", "gain", "se", "low", "high", "trusted", "diagnostics", "note"]
_ESTIMATES = re.compile(r"(value|gain|se|low|high|reviews)$")  # matches the ends of those columns' names

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Units:
    """How to print an outcome: in percentage points if it is 0 or 1, and else to 1% of its standard deviation."""

    is_rate: bool
    decimals: int

    @property
    def scale(self) -> float:
        return 100.0 if self.is_rate else 1.0

    @property
    def suffix(self) -> str:
        return " points" if self.is_rate else ""

    def change(self, value: float | None) -> str:
        """Format a difference, such as "+3.2"."""
        if value is None or math.isnan(value):
            return "n/a"
        return f"{value * 100:+z.1f}" if self.is_rate else f"{value:+z,.{self.decimals}f}"

    def level(self, value: float) -> str:
        """Format a mean, such as "71.0%"."""
        return f"{value:.1%}" if self.is_rate else f"{value:z,.{self.decimals}f}"

    def with_interval(self, value: float, low: float, high: float) -> str:
        """Format a difference with its unit and interval."""
        return f"{self.change(value)}{self.suffix} (95% interval {self.change(low)} to {self.change(high)})"


@dataclass(frozen=True)
class Findings:
    """Everything that a report says about one log. Gains keep the outcome's own sign."""

    log: ope.Log
    outcome: Outcome
    cost: float
    prices: tuple[float, ...]  # the price of each treatment, or of every arm, in multiples of `cost`
    health: ope.Health
    by: str | None  # the feature that groups the effects
    effects: ope.Effects | None  # None if every regime is deterministic
    table: pd.DataFrame  # a row for each policy, with the baseline first and the learned router last
    by_estimator: pd.DataFrame  # the written policies' gains by several estimators
    notes: tuple[str, ...]  # the sentences that describe the method
    candidates: Mapping[str, Policy]
    evaluations: Mapping[str, ope.Evaluation]  # by policy; the router's is on held-out episodes
    router: policies.Router | None  # None if the log was too small to train one, or has no effects to learn from
    router_lead: tuple[str, ope.Estimate] | None  # the best written policy, and the router's net gain over it
    choice: str

    def net_gain(self, cost: float) -> ope.Estimate:
        """Return the chosen policy's gain over the baseline, net of this cost per review. At 0 it is the plain gain."""
        return self.evaluations[self.choice].net_gain(self.choice, [cost * price for price in self.prices])

    @cached_property
    def units(self) -> Units:
        outcomes = self.log.outcomes(self.outcome.name)
        known = outcomes[np.isfinite(outcomes)]
        decimals = max(2 - math.floor(math.log10(known.std() if np.ptp(known) else 1.0)), 0)
        return Units(bool(np.isin(known, (0, 1)).all()), decimals)

    @property
    def baseline(self) -> str:
        return next(iter(self.candidates))

    @property
    def arm_names(self) -> list[str]:
        """A name for each arm, control first. A simulated trial numbers its arms, but records their names."""
        if self.log.arms.named:
            return list(map(str, self.log.arms))
        named = self.log.config.get("treatments", ())
        if len(named) == self.log.n_arms - 1:
            return ["control", *(str(treatment["name"]) for treatment in named)]
        return ["control", *(["review"] if self.log.n_arms == 2 else [f"arm {k}" for k in range(1, self.log.n_arms)])]

    def with_choice(self, choice: str) -> "Findings":
        """Return these findings with another policy chosen, such as the one that a plan selected."""
        table = self.table.assign(chosen=self.table["policy"] == choice)
        return replace(self, choice=choice, table=table, router_lead=None)


def analyse(
    log: ope.Log,
    written: Mapping[str, Policy],
    *,
    baseline: tuple[str, Policy] = ("never", Never()),
    cost: float,
    by: str | None,
    estimator: str,
    cluster: str | None,
    shadow: str,
    outcome: str | None = None,
    seed: int = 0,
    learner: str = "tree",
    prices: Sequence[float] | None = None,
    progress: Progress = lambda _: None,
    run_trial: Callable[[policies.Design], ope.Log] | None = None,
) -> Findings:
    """Score the `written` policies, estimate effects, train a router, and choose the best policy net of cost.

    The outcome's direction is the one that the log declares. An arm costs `cost` times its entry in `prices`.

    The router is tested on half of the log. With `run_trial`, it learns from the whole log instead, and is tested in a
    new trial, as a regime beside the baseline and the best written policy.
    """
    check_cost(cost)
    log = log.settled()
    prices = tuple(prices or [1.0] * (log.n_arms - 1))
    costs = [cost * price for price in prices]
    base_name, base = baseline
    if ROUTER in written or str(written.get(base_name, base)) != str(base):
        raise ope.PolicyError(f"The names {base_name!r} and {ROUTER!r} are taken. Rename your policy with NAME=POLICY.")
    candidates = {base_name: base, **written}
    target = Outcome.of(log, log.outcome_name(outcome))
    evaluate = partial(
        ope.evaluate, baseline=base, estimator=estimator, cluster=cluster, shadow=shadow, outcomes=[target.name]
    )

    progress(f"Scoring {len(candidates)} policies on the log")
    evaluations = dict.fromkeys(candidates, evaluate(log, candidates))
    by_estimator = _cross_check(
        partial(evaluate, log, candidates), _REGIME_CROSS_CHECKS if log.regimes else _CROSS_CHECKS
    )
    choice = _best_policy(evaluations[base_name], candidates, costs, target)

    effects = router = router_lead = None
    if log.within_regimes().n_episodes:
        by = by or _default_grouping(log.within_regimes())
        progress(f"Estimating effects by {by}" if by else "Estimating the effect of a review")
        effects = ope.effects(log, by, outcome=outcome, cluster=cluster, shadow=shadow)
        where = "the log, and testing it in a new trial" if run_trial else "half the log, and testing it on the rest"
        progress(f"Training a router on {where}")
    try:
        with gathered_warnings(pass_on=False):  # warnings about half the log would repeat those about all of it
            setup = CrossFitting.of(log, Objective.of(log, outcome, costs), None, cluster, shadow)
            trained, test_log = train_router(setup, learner, 0 if run_trial else _HOLDOUT, seed)
            # The best written policy is scored on the same held-out episodes, so that their shared noise cancels.
            finalists = {ROUTER: trained, choice: candidates[choice]}
            if run_trial:
                test_log = run_trial(split_test(finalists, base))
            assert test_log is not None
            evaluations[ROUTER] = test = evaluate(test_log, finalists)
            trained = replace(trained, held_out=trained.held_out or summarize_held_out(test, ROUTER, setup.objective))
    except ope.LogError as cause:
        if effects:  # An A/B test is not at fault for having no router, and its page explains that.
            warn(Code.NO_ROUTER, f"No router was trained. {cause}")
    else:
        candidates[ROUTER] = router = trained
        for diagnostic in test._diagnostics(ROUTER):  # `evaluate` would have warned of these, but was silenced
            if diagnostic.severity is not Severity.UNVERIFIED:
                warn(diagnostic.code, f"For the {ROUTER}: {diagnostic}.")
        router_lead = choice, test.net_gain(ROUTER, costs, over=choice)
        outranked = choice != base_name and _standing(test, ROUTER) < _standing(evaluations[choice], choice)
        if _improves(router_lead[1], target) and _standing(test, ROUTER) and not outranked:
            choice = ROUTER

    rows = []
    for name, evaluation in evaluations.items():
        row = evaluation.table.set_index("policy").loc[name].to_dict()
        row |= evaluation.net_gain(name, costs).columns("net_gain", "net_")
        row |= {"priced_reviews": evaluation.spent(name, prices), "chosen": name == choice}
        if not _standing(evaluation, name):  # its numbers are those of the regimes that it was scored as following
            row |= dict.fromkeys(filter(_ESTIMATES.search, row), math.nan)
        rows.append({"policy": name, "rule": str(candidates[name]), **row})
    return Findings(
        log=log,
        outcome=target,
        cost=cost,
        prices=prices,
        health=ope.check(log),
        by=by,
        effects=effects,
        table=pd.DataFrame(rows),
        by_estimator=by_estimator,
        notes=evaluations[base_name].notes,
        candidates=candidates,
        evaluations=evaluations,
        router=router,
        router_lead=router_lead,
        choice=choice,
    )


def default_candidates(log: ope.Log, regimes: Mapping[str, Policy], baseline: Policy) -> dict[str, Policy]:
    """Return what a report compares if it is given no policy: the log's regimes, or else fixed arms.

    `regimes` are those that the log was read with. A stored trial records its own as text, which for a rule is enough.
    """
    found = dict(regimes)
    if log.regimes is not None and not found:
        live = log.config.get("design", {})
        texts = dict(zip(live.get("names", ()), live.get("policies", ()), strict=True))
        texts |= {name: each["policy"] for name, each in log.config.get("regimes", {}).items()}  # from a simulation
        for name, text in texts.items():
            with suppress(ope.PolicyError):
                found[name] = policies.rule(text)
    kept = {
        name: each for name, each in found.items() if str(each) != str(baseline) and not isinstance(each, RandomRule)
    }
    if not kept and log.arms.named:  # the treatments that were drawn most often
        commonest = np.argsort(-np.bincount(log.arm, minlength=log.n_arms)[1:], kind="stable")[:_MAX_FIXED_ARMS] + 1
        kept = {
            f"always {log.arms[arm]}": policies.rule(repr(log.arms[arm]))
            for arm in commonest
            if log.possible[log.eligible, arm].all()
        }
    return kept or {"always": policies.rule("always")}


def _improves(net_gain: ope.Estimate, outcome: Outcome) -> bool:
    """Return whether the estimate points in the good direction, and has a standard error."""
    return outcome.sign * net_gain.value > 0 and net_gain.se > 0


def _standing(evaluation: ope.Evaluation, name: str) -> int:
    """Return 0 if the policy or the baseline is unsupported, 1 if the row is otherwise unreliable, and else 2."""
    codes = {each.code for each in unreliable(evaluation._diagnostics(name))}
    return 0 if codes & UNSUPPORTED else 1 if codes else 2


def _best_policy(evaluation: ope.Evaluation, names: Iterable[str], costs: Sequence[float], outcome: Outcome) -> str:
    """Return the policy with the best net gain, or the baseline (the first name) if none improves on it.

    A policy whose row is unreliable ranks below every policy whose row is not. An unsupported one is never chosen.
    """
    baseline, *others = names
    ranks = {
        name: (_standing(evaluation, name), outcome.sign * net_gain.value)
        for name in others
        if _improves(net_gain := evaluation.net_gain(name, costs), outcome) and _standing(evaluation, name)
    }
    return max(ranks, key=ranks.__getitem__, default=baseline)


def _cross_check(evaluate: Callable[..., ope.Evaluation], estimators: Iterable[str]) -> pd.DataFrame:
    """Return a row for each policy and each of several estimators. An estimator that rejects the log is left out.

    Their diagnostics stay in these rows. As warnings, they would be mistaken for the main result's.
    """
    tables = []
    for name in estimators:
        with suppress(ope.LogError), gathered_warnings(pass_on=False):
            tables.append(evaluate(estimator=name).table[_CROSS_CHECK_COLUMNS])
    return pd.concat(tables, ignore_index=True)


def _default_grouping(log: ope.Log) -> str | None:
    """Return the feature to group effects by, or None if none suits.

    It is `tool`, or else a numeric `risk`, or else the categorical feature with the most values that a plot can show.
    """
    rows = log.rows.loc[log.randomized, list(log.features)]
    counts = rows.select_dtypes("category").nunique()
    counts = counts[counts.between(2, _MAX_GROUPS)]
    if "tool" in counts:
        return "tool"
    if "risk" in rows and rows["risk"].dtype == float and rows["risk"].nunique() > 1:
        return "risk"
    return str(counts.idxmax()) if len(counts) else None
