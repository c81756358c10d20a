"""Choosing among a plan's candidates, by the rules that it declared."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result
from ope.diagnostics import Code, unreliable
from ope.errors import InputError, gathered_warnings, shown, warn
from ope.inference.clusters import Clusters
from ope.inference.estimate import UNKNOWN, Estimate, weighted_sum
from ope.inference.multiplicity import band, simultaneous_level
from ope.log.outcomes import result_names
from ope.models.fit import fit
from ope.models.shadow import wants_shadow
from ope.policy import Never, Policy, target_probabilities
from ope.support import explain_unsupported, unsupported_rows
from policies.learning.holdout import held_out_episodes, split
from policies.planning.plan import REVIEWS, Plan
from policies.routers.router import Router


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Result):
    """One row per candidate. `utility` is its gain over the baseline, with a band that holds for all the plan's tests.

    `gain`, `low` and `high` are the leader's gain in utility on held-out episodes, which had no say in the choice.
    """

    choice: str | None = None  # None keeps the baseline
    policy: Policy = field(default_factory=Never)

    _plotted = ("policy", "utility", "Gain in utility")
    _headline = ("policy", "utility", "band_low", "band_high", "chosen", "gain", "low", "high")


class _Test(NamedTuple):
    what: str
    estimate: Estimate
    side: int  # 1 if the estimate must be above the limit, and -1 if below
    limit: float


def select(log: ope.Log, plan: Plan, *, registered: str | None = None) -> Selection:
    """The candidate of greatest utility among those shown to beat the baseline and to pass every veto.

    `registered` is the hash that the plan had before outcomes were seen. A trial folder may hold it already.
    """
    log = log.settled()
    terms, opening = plan.terms, _check_registration(log, plan, registered)
    names = {key: key if key == REVIEWS else result_names(log, key)[0] for key in (*terms.utility, *terms.vetoes)}
    if terms.least_completion is not None:
        names[terms.completion] = log.outcome_name(None if terms.completion == "outcome" else terms.completion)
    columns = [name for name in dict.fromkeys(names.values()) if name != REVIEWS] or [log.outcome_name()]
    clusters = Clusters.of(log, terms.cluster)
    held = held_out_episodes(log, clusters, terms.holdout, terms.seed)
    outcomes = [name for name in columns if name in log.outcome_names] or [log.outcome_name()]
    searched, unseen = split(log, held, outcomes, log.features, wants_shadow(terms.shadow))

    # Verdicts in doubt would put every candidate in doubt, so the choice is then made without them.
    shadow = wants_shadow(terms.shadow) and not any(
        fit(searched, outcome, log.features, True).shadow.diagnostics() for outcome in outcomes
    )

    def evaluate(part: ope.Log, candidates: dict[str, Policy]) -> ope.Evaluation:
        return ope.evaluate(
            part,
            candidates,
            baseline=plan.baseline,
            estimator=terms.estimator,
            cluster=clusters.by,
            shadow=shadow,
            outcomes=columns,
        )

    def utility(result: ope.Evaluation, name: str) -> Estimate:
        return weighted_sum([result.gain(name, names[key]) for key in terms.utility], list(terms.utility.values()))

    unsupported = {name: why for name, policy in plan.candidates.items() if (why := _unsupported(log, name, policy))}
    supported = {name: policy for name, policy in plan.candidates.items() if name not in unsupported}
    with gathered_warnings(pass_on=False):  # each doubt becomes a row's reason
        found = evaluate(searched, supported or dict(plan.candidates))
    utilities = {name: utility(found, name) for name in supported}
    tests = {name: list(_tests(found, name, plan, names)) for name in supported}
    level = simultaneous_level([*utilities.values(), *(test.estimate for each in tests.values() for test in each)])
    objections = {name: _objections(log, plan.candidates[name], found, name, tests[name], level) for name in tests}

    ranked = sorted(utilities, key=lambda name: -np.nan_to_num(utilities[name].value, nan=-np.inf))
    bands = {name: band(estimate, level) for name, estimate in utilities.items()}
    choice = next((name for name in ranked if not objections[name] and bands[name][0] > 0), None)
    leader = choice or next((name for name in ranked if not objections[name]), ranked[0])
    rows = []
    for name in ranked:
        reasons = objections[name] + ["it is not shown to beat the baseline"] * (not bands[name][0] > 0)
        reason = "" if name == choice else "; ".join(reasons) or f"{shown(choice)} has a greater utility"
        row = {
            "policy": name,
            "utility": utilities[name].value,
            "band_low": bands[name][0],
            "band_high": bands[name][1],
        }
        fair = name == leader and held.any()
        estimate = utility(evaluate(unseen, {name: plan.candidates[name]}), name) if fair else UNKNOWN
        rows.append(row | {"chosen": name == choice, **estimate.columns("gain"), "reason": reason})
    rows += [{"policy": name, "chosen": False, "reason": why} for name, why in unsupported.items()]

    notes = [f"Choose {shown(choice)}." if choice else f"Keep the baseline, {shown(plan.baseline, 200)}."]
    notes += [f"{shown(row['policy'])} is rejected: {row['reason']}." for row in rows if row["reason"]]
    notes.append(
        f"The choice rests on {searched.n_episodes:,} episodes, where the best of several looks better than it is. "
        + (
            f"The leader's gain is from the other {unseen.n_episodes:,}."
            if held.any()
            else "None was held out to measure it."
        )
    )
    notes += [opening, *found._assumptions]
    return Selection(
        pd.DataFrame(rows), tuple(dict.fromkeys(notes)), choice, plan.candidates[choice] if choice else plan.baseline
    )


def _unsupported(log: ope.Log, name: str, policy: Policy) -> str | None:
    target = target_probabilities(name, policy, log)
    return explain_unsupported(log, target).removesuffix(".") if unsupported_rows(log, target).any() else None


def _check_registration(log: ope.Log, plan: Plan, registered: str | None) -> str:
    hashes = [str(each).strip().lower() for each in (log.config.get("plan"), registered) if each]
    for earlier in hashes:
        if len(earlier) < 8 or not plan.digest.startswith(earlier):
            raise InputError(
                f"The plan's hash is {plan.digest[:16]}, but {shown(earlier[:16])} was registered, so it has changed "
                "since. Use the plan as it was, or run a new trial under this one."
            )
    if not hashes:
        warn(
            Code.PLAN_NOT_REGISTERED,
            "Nothing shows that this plan was fixed before the outcomes were seen. Give its hash with --registered.",
        )
    return f"The plan's hash is {plan.digest[:16]}{', as registered' * bool(hashes)}."


def _tests(found: ope.Evaluation, name: str, plan: Plan, columns: dict[str, str]) -> Iterator[_Test]:
    terms = plan.terms
    if terms.least_completion is not None:
        yield _Test("completion", found.value(name, columns[terms.completion]), 1, terms.least_completion)
    for key, veto in terms.vetoes.items():
        for kind, limit in veto.model_dump(exclude_none=True).items():
            bound, figure = kind.split("_")
            estimate = (found.value if figure == "value" else found.gain)(name, columns[key])
            what = columns[key] if figure == "value" else f"change in {columns[key]}"
            yield _Test(what, estimate, 1 if bound == "least" else -1, limit)


def _objections(
    log: ope.Log, policy: Policy, found: ope.Evaluation, name: str, tests: list[_Test], level: float
) -> list[str]:
    """A limit must be shown to hold, so too little evidence fails it."""
    objections = []
    for what, estimate, side, limit in tests:
        low, high = band(estimate, level)
        worst, best = (low, high)[::side]
        if not side * (worst - limit) >= 0:
            how = "is" if side * (best - limit) < 0 else "may be"
            objections.append(
                f"its {what} ({low:.4g} to {high:.4g}) {how} {'below' if side > 0 else 'above'} {limit:g}"
            )
    if isinstance(policy, Router) and policy._seen.reused_in(log):
        objections.append("it was trained on these episodes")
    return objections + list(map(str, unreliable(found._diagnostics(name))))
