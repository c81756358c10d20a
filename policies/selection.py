"""`select`: choose among a plan's candidates, by the rules that the plan fixed in advance."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result, with_diagnostics
from ope.diagnostics import Code, Diagnostic, is_trusted, trust_columns, unreliable
from ope.errors import InputError, gathered_warnings, shown, warn
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate, weighted_sum
from ope.inference.multiplicity import band, simultaneous_level
from ope.log.outcomes import Outcome
from ope.log.targets import target_probabilities
from ope.models.fit import fit
from ope.models.shadow import wants_shadow
from ope.policy import Policy
from ope.prices import price_by_arm
from ope.support import explain_unsupported, unsupported_rows
from policies.learning.holdout import split_log
from policies.limits import Limit
from policies.planning.plan import DEFAULT_UTILITY, Plan, Terms
from policies.routers.router import Router, warn_of_opposite_direction
from policies.utility import REVIEWS, result_column, utility_weights


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Result):
    """The result of `select`.

    Attributes:
        table: One row per candidate, best first. `utility` is its improvement over the baseline, so higher is always
            better. `band_low` and `band_high` hold for all of the plan's tests together. `chosen` marks the choice,
            and `reason` explains each rejection. `gain`, `low` and `high` are measured on the held-out episodes, and
            only for the chosen candidate or, if none is chosen, the leading one. Under the default utility that gain
            is in the outcome's own sign, and otherwise it is a gain in utility. `better` gives its direction.
            `trusted`, `diagnostics` and `note` say whether a row can be relied on.
        notes: Sentences that state the choice and explain the table.
        choice: The name of the chosen candidate, or None if the baseline is kept. If its row is not `trusted`, it is
            only the candidate to confirm first.
        policy: The chosen candidate, or else the baseline.
    """

    choice: str | None
    policy: Policy

    _plotted = ("policy", "utility", "Gain in utility")
    _headline = ("policy", "utility", "band_low", "band_high", "chosen", "gain", "low", "high")


def select(log: ope.Log, plan: Plan, *, registered: str | None = None) -> Selection:
    """Choose the candidate with the greatest utility, among those shown to beat the baseline and keep every limit.

    The default utility is the primary outcome, in the direction that the log declares. A plan's own weights are
    signed, and are used as given. A candidate that is unsupported, or whose estimate is unreliable, is rejected. One
    whose estimate depends on a model that the log cannot check may be chosen, but is not `trusted`.
    docs/planning.md describes the method.

    Args:
        log: The log of the trial that ran under the plan.
        plan: The plan, from `read_plan`.
        registered: The plan's hash from before any outcome was seen, or its first 8 or more characters. A trial folder
            may record it already.

    Returns:
        A `Selection` with one row per candidate.

    Raises:
        InputError: If the plan has changed since it was registered.

    Examples:
        >>> import pathlib, policies, sim
        >>> _ = pathlib.Path("plan.toml").write_text('candidates = { risky = "risk > 0.5", late = "step > 4" }')
        >>> plan = policies.read_plan("plan.toml")
        >>> policies.select(sim.simulate("tabular", 2000, seed=1, plan=plan), plan).choice
        'risky'
    """
    log, terms, candidates = log.settled(), plan.terms, plan.candidates
    hash_note = _check_registration(log, plan, registered)
    weights, objective, direction_note = _utility(log, terms)
    prices = price_by_arm(terms.prices or 0.0, log.arms)
    columns = [*(column for column, _ in weights), *(result_column(log, name) for name in terms.vetoes)]
    columns += [] if terms.least_completion is None else [terms.completion_column(log)]
    columns = [name for name in dict.fromkeys(columns) if name != REVIEWS] or [log.outcome_name()]
    outcomes = [name for name in columns if name in log.outcome_names] or [log.outcome_name()]

    clusters, shadow = Clusters.of(log, terms.cluster), wants_shadow(terms.shadow)
    search_log, test_log = split_log(log, clusters, terms.holdout, terms.seed, outcomes, log.features, shadow)
    # A diagnostic about shadow verdicts would reject every candidate, so the choice is then made without them.
    shadow = shadow and not any(fit(search_log, name, log.features, True).shadow.diagnostics() for name in outcomes)
    evaluate = partial(plan.evaluate, cluster=clusters.by, shadow=shadow, outcomes=columns)

    def utility(result: ope.Evaluation, name: str, sign: int) -> Estimate:
        parts = [(result.gain(name, column), sign * weight) for column, weight in weights]
        parts += [(result._extra_spending(name, prices), -sign * objective.sign)] if prices.any() else []
        return weighted_sum([each for each, _ in parts], [weight for _, weight in parts])

    unsupported = _unsupported(log, candidates, partial(evaluate, log))
    supported = {name: policy for name, policy in candidates.items() if name not in unsupported}
    with gathered_warnings(pass_on=False):  # Each diagnostic is reported in its own row.
        result = evaluate(search_log, supported or candidates)
    utilities = {name: utility(result, name, objective.sign) for name in supported}
    limits = {name: list(_limits(log, terms, result, name)) for name in supported}
    tests = [*utilities.values(), *(each for own in limits.values() for _, each in own)]
    level = simultaneous_level(tests) if tests else 0.95

    rows: dict[str, dict[str, Any]] = {}  # best first
    choice, admissible = None, []  # An admissible candidate keeps every limit, and has a reliable estimate.
    for name in sorted(supported, key=lambda name: -np.nan_to_num(utilities[name].value, nan=-np.inf)):
        policy, diagnostics = supported[name], result._diagnostics(name)
        warn_of_opposite_direction(policy, objective)
        if isinstance(policy, Router) and policy._seen.reused_in(log):
            diagnostics = [Diagnostic(Code.TRAINED_ON_LOG, "it was trained on these episodes"), *diagnostics]
        breaches = (limit.breach(*band(estimate, level)) for limit, estimate in limits[name])
        reasons = [*filter(None, breaches), *map(str, unreliable(diagnostics))]
        if not reasons:
            admissible.append(name)
        low, high = band(utilities[name], level)
        if not low > 0:
            reasons.append("it is not shown to beat the baseline")
        if not reasons and choice is None:
            choice = name
        reason = "" if name == choice else "; ".join(reasons) or f"{shown(choice)} has a greater utility"
        rows[name] = {"policy": name, "utility": utilities[name].value, "band_low": low, "band_high": high}
        rows[name] |= {"chosen": not reason, **UNKNOWN.columns("gain"), "diagnostics": diagnostics, "reason": reason}
    for name, why in unsupported.items():
        rows[name] = {"policy": name, **dict.fromkeys(("utility", "band_low", "band_high"), np.nan), "chosen": False}
        rows[name] |= {**UNKNOWN.columns("gain"), "diagnostics": [why], "reason": why.message}

    holdout_note = "No episodes were held out to measure its gain."
    if terms.holdout and supported:
        leader = choice or (admissible or list(rows))[0]
        test = evaluate(test_log, {leader: candidates[leader]})
        rows[leader] |= utility(test, leader, 1).columns("gain")
        rows[leader]["diagnostics"] = [*rows[leader]["diagnostics"], *test._diagnostics(leader)]
        holdout_note = f"Its gain is therefore measured on the other {test_log.n_episodes:,}."

    notes = [f"Choose {shown(choice)}." if choice else f"Keep the baseline, {shown(plan.baseline, 200)}."]
    if choice and not is_trusted(rows[choice]["diagnostics"]):
        doubts = trust_columns(rows[choice]["diagnostics"])["note"]
        notes = [
            f"Confirm {shown(choice)} first, on fresh episodes, and keep the baseline until then. It leads, but its "
            f"estimate is not trusted: {doubts}."
        ]
    notes += [f"{shown(name)} is rejected: {row['reason']}." for name, row in rows.items() if row["reason"]]
    searched = f"The leading candidate was picked on {search_log.n_episodes:,} episodes, which overstate its utility."
    notes += [f"{searched} {holdout_note}"] if supported else []
    notes += [hash_note, *result._assumptions, direction_note, *log.arms.control_notes]
    notes += ["The plan's prices are taken off each utility and gain."] if prices.any() else []
    table = pd.DataFrame(rows.values()).assign(better=objective.better, **log.arms.control_column)
    table = with_diagnostics(table, "policy", silent=list(Code))
    return Selection(table, tuple(dict.fromkeys(notes)), choice, candidates[choice] if choice else plan.baseline)


def _utility(log: ope.Log, terms: Terms) -> tuple[list[tuple[str, float]], Outcome, str]:
    """Return the (column, weight) pairs to add up, the direction of their sum, and a note that states it."""
    # The default is recognized by value, because writing it out does not change a plan's hash.
    if terms.utility == DEFAULT_UTILITY:
        outcome = Outcome.of(log, log.outcome_name())
        meaning = f" utility is the fall in {outcome.name}." if outcome.lower_is_better else ""
        return [(outcome.name, 1.0)], outcome, outcome.direction_note + meaning
    weights = list(utility_weights(log, terms.utility).items())
    formula = ", ".join(f"{weight:+g} for {column}" for column, weight in weights)
    return weights, Outcome("utility"), f"Higher utility is better, with the plan's weights: {formula}."


def _limits(log: ope.Log, terms: Terms, result: ope.Evaluation, name: str) -> Iterator[tuple[Limit, Estimate]]:
    """Yield the plan's `least_completion` and vetoes, each with the candidate's estimate of what it limits."""
    if terms.least_completion is not None:
        yield Limit("completion", 1, terms.least_completion), result.value(name, terms.completion_column(log))
    for key, veto in terms.vetoes.items():
        column = result_column(log, key)
        for kind, bound in veto.model_dump(exclude_none=True).items():
            side = 1 if kind.startswith("least") else -1
            if kind.endswith("value"):
                yield Limit(column, side, bound), result.value(name, column)
            else:
                yield Limit(f"change in {column}", side, bound), result.gain(name, column)


def _unsupported(
    log: ope.Log, candidates: Mapping[str, Policy], evaluate: Callable[[Mapping[str, Policy]], ope.Evaluation]
) -> dict[str, Diagnostic]:
    """Return a diagnostic for each candidate that the whole log, held-out episodes included, cannot speak for."""
    found = {}
    for name, policy in candidates.items():
        if unsupported_rows(log, target := target_probabilities(name, policy, log)).any():
            found[name] = Diagnostic(Code.POLICY_UNSUPPORTED, explain_unsupported(log, target).removesuffix("."))
    if log.regimes is None:
        return found
    # Each of a candidate's arms may be possible, although no one regime takes them all in the same episode.
    with gathered_warnings(pass_on=False):
        result = evaluate(candidates)
    flagged = ((name, each) for name in candidates for each in result._diagnostics(name))
    codes = (Code.POLICY_UNSUPPORTED, Code.BASELINE_UNSUPPORTED)
    return {name: each for name, each in flagged if each.code in codes} | found


def _check_registration(log: ope.Log, plan: Plan, registered: str | None) -> str:
    """Refuse a plan that differs from the registered one, or warn if none was registered. Returns a note."""
    hashes = [str(each).strip().lower() for each in (log.config.get("plan"), registered) if each]
    for earlier in hashes:
        if len(earlier) < 8 or not plan.digest.startswith(earlier):
            raise InputError(
                f"The plan's hash is {plan.digest[:16]}, but {shown(earlier[:16])} was registered, so the plan has "
                "changed. Use the plan as it was, or run a new trial under this one."
            )
    if not hashes:
        warn(
            Code.PLAN_NOT_REGISTERED,
            "Nothing shows that this plan was fixed before the outcomes were seen. Give its hash with --registered.",
        )
    return f"The plan's hash is {plan.digest[:16]}{', as registered' if hashes else ''}."
