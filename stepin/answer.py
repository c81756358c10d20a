"""A report's answer in words: which rule to use, what it gains, how many reviews it takes, and how sure that is."""

import re
from dataclasses import dataclass, replace

from ope.diagnostics import is_trusted, unreliable
from ope.log.outcomes import cost_names
from policies import Confirmation
from policies.routers.router import as_rule
from stepin.findings import ROUTER, UNSUPPORTED, Findings


@dataclass(frozen=True)
class Answer:
    """The conclusion about the chosen policy. `gain`, `low` and `high` keep the outcome's own sign."""

    verdict: str  # confirmed, refuted or undecided; "unconfirmed" if no fresh episodes were run
    deploy: bool
    policy: str
    rule: str
    gain: float
    low: float
    high: float
    reviews: float
    headline: str  # printed above the rule, which completes it
    sentences: tuple[str, ...]


def make_answer(findings: Findings, confirmation: Confirmation | None = None) -> Answer:
    """Return the answer from the confirmation's fresh episodes if there are any, and otherwise from the log alone."""
    answer = _from_log(findings) if confirmation is None else _from_confirmation(findings, confirmation)
    named = [f"{arm} is {name}" for arm, name in enumerate(findings.arm_names) if name != f"arm {arm}"]
    legend = [f"Arm {_join(named)}."] if len(named) > 2 else []
    legend = findings.log.arms.control_notes or legend
    return replace(answer, sentences=(*legend, *answer.sentences, findings.outcome.direction_note))


def _from_confirmation(findings: Findings, confirmation: Confirmation) -> Answer:
    """Return the answer of a study, whose baseline is never to review."""
    units, verdict = findings.units, confirmation.verdict
    rivals = confirmation.table.set_index("against")
    never = rivals.loc["never"].to_dict()
    net_gains = [
        f"{units.with_interval(row['net_gain'], row['net_low'], row['net_high'])} over "
        + (f"{name} reviewing" if name in ("never", "always") else name)
        for name, row in rivals[rivals["verdict"] != "same"].iterrows()
    ]
    opening = {"confirmed": "Confirmed", "refuted": "Refuted", "undecided": "Not confirmed"}[verdict]
    evidence = (
        f"{opening} on {never['episodes']:,} fresh episodes per policy. "
        f"{_cost_phrase(findings)}, its net gain is {_join(net_gains)}."
    )
    deploy = verdict == "confirmed" and never["verdict"] != "same"
    if never["verdict"] == "same":  # the chosen policy never reviews
        headline = "Keep running without review:"
        if verdict == "refuted":
            headline = "The log's choice did worse than always reviewing:"
        sentences = ["No rule was shown to be worth its reviews.", evidence]
    else:
        lead_in, predicted = _lead_in(findings), findings.net_gain(cost=0.0)
        headline = f"Do not deploy yet. The best rule found is to {lead_in}"
        if deploy:
            headline = f"Deploy this rule. {lead_in.capitalize()}"
        origin = "was learned from the log" if findings.choice == ROUTER else f"is the policy {findings.choice!r}"
        source = "A trial of it" if findings.choice == ROUTER and findings.log.regimes else "The log"
        sentences = [
            f"It changes {_outcome_phrase(findings)} by "
            f"{units.with_interval(never['gain'], never['low'], never['high'])}, from "
            f"{units.level(never['rival_value'])} to {units.level(never['value'])}, "
            f"with {never['reviews']:.2f} reviews per episode.",
            evidence,
            f"The rule {origin}. {source} predicted {units.with_interval(predicted.value, *predicted.interval())}.",
        ]
    rule = str(findings.candidates[findings.choice])
    estimates = never["gain"], never["low"], never["high"], never["reviews"]
    return Answer(verdict, deploy, findings.choice, rule, *estimates, headline, tuple(sentences))


def _from_log(findings: Findings) -> Answer:
    """Return the answer of a report, which estimates the chosen policy on the same log that chose it."""
    units = findings.units
    row = findings.table.set_index("policy").loc[findings.choice]
    gain, net_gain = findings.net_gain(cost=0.0), findings.net_gain(findings.cost)
    diagnostics = findings.evaluations[findings.choice]._diagnostics(findings.choice)
    unsupported = ~findings.table["diagnostics"].map(UNSUPPORTED.isdisjoint)
    # The best of several policies looks better than it is, so the intervals hold for all at once (Bonferroni).
    compared = max(int((~unsupported.iloc[1:]).sum()), 1)
    level = 1 - 0.05 / compared
    low, high = gain.interval(level)
    pays = all(findings.outcome.sign * end > 0 for end in net_gain.interval(level))
    deploy = pays and is_trusted(diagnostics)
    if unsupported.iloc[1:].all() and unsupported.any():
        headline = "This log cannot compare these policies, so keep the baseline:"
        which, flag = ("the baseline", "--baseline") if unsupported.iloc[0] else ("these policies", "--policy")
        sentences = [f"No regime of this trial could have followed {which}. Give one of its regimes as {flag}."]
    elif not (findings.table["se"] > 0).any():
        headline = "This log cannot compare these policies, so keep the baseline:"
        sentences = [
            "Too few episodes follow these policies, or distinguish them from the baseline. Log more episodes or "
            "shadow verdicts, or run a trial in which each of them is a regime."
        ]
    elif findings.choice == findings.baseline:
        headline = "Keep the baseline:"
        sentences = [f"{_cost_phrase(findings)}, no policy is estimated to improve on it."]
    else:
        lead_in = _lead_in(findings)
        if deploy:
            headline = f"Deploy this rule in a confirming trial. {lead_in.capitalize()}"
        elif pays and not unreliable(diagnostics):
            headline = f"Confirm this rule on fresh episodes before you rely on it. {lead_in.capitalize()}"
        else:
            headline = f"No rule is shown to pay yet. The most promising is to {lead_in}"
        sentences = [
            f"It changes {_outcome_phrase(findings)} by an estimated "
            f"{units.with_interval(gain.value, low, high)} compared with {findings.baseline!r}, "
            f"with {row['reviews']:.2f} reviews per episode.",
            f"{_cost_phrase(findings)}, its net gain is "
            f"{units.with_interval(net_gain.value, *net_gain.interval(level))}."
            if findings.cost
            else "Reviews are assumed to be free. Give their cost with --cost.",
        ]
        if compared > 1:
            sentences.append(f"The best of {compared} policies looks better than it is, so the intervals are widened.")
        if diagnostics:
            sentences.append(f"{'Note' if is_trusted(diagnostics) else 'The estimate is not trusted'}: {row['note']}.")
    if not findings.cost and (costs := cost_names(findings.log)) and findings.log.arms.named:
        sentences.append(f"The log's {_join(costs)} is not counted. To weigh it, use stepin frontier --spend.")
    if findings.effects is None:
        lacking = "effects of single reviews" + ("" if findings.log.branches else ", and no router")
        sentences.append(f"Every regime is deterministic, so the log gives no {lacking}.")
    sentences.append("Not confirmed: these estimates come from the log alone, and no fresh episodes were run.")
    estimates = gain.value, low, high, row["reviews"]
    return Answer("unconfirmed", deploy, findings.choice, row["rule"], *estimates, headline, tuple(sentences))


def _lead_in(findings: Findings) -> str:
    """Return the end of the headline, which introduces the chosen rule."""
    policy = findings.candidates[findings.choice]
    if as_rule(policy) is None:
        return "decide by:"
    if (rule := as_rule(policy)) and rule.arms:
        return "choose the arm by:"
    if findings.log.n_arms == 2:
        return "review a call when:"
    return "choose the arm by:" if re.match(r"\d+ if ", str(policy)) else f"use {findings.log.arms.label(1)} when:"


def _outcome_phrase(findings: Findings) -> str:
    """Return what a sentence calls the outcome."""
    if findings.outcome.name != "outcome":
        return findings.outcome.name.removeprefix("outcome_")
    if not findings.units.is_rate:
        return "the mean outcome"
    return "the outcome's rate" if findings.outcome.lower_is_better else "the success rate"


def _cost_phrase(findings: Findings) -> str:
    """Return the opening of a sentence, such as "At a cost of 1 point per review"."""
    units = findings.units
    prices = [f"{findings.cost * price * units.scale:g}" for price in findings.prices]
    if len(prices) > 8 and len(set(prices)) > 1:
        return "At the arms' prices"
    if len(prices) == findings.log.n_arms and len(set(prices)) > 1:
        by_arm = [f"{price} for {name}" for price, name in zip(prices, findings.arm_names, strict=True)]
        return f"At prices{' in points' if units.is_rate else ''} of {_join(by_arm)}"
    if len(set(prices)) > 1:
        return f"At costs of {_join(prices)}{units.suffix} for a review by each arm"
    return f"At a cost of {prices[0]}{units.suffix.rstrip('s') if prices[0] == '1' else units.suffix} per review"


def _join(items: list[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
