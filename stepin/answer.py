"""The answer in plain words: which rule, for what gain, at how many reviews, and how sure."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from policies import Confirmation
from policies.routers.router import as_rule
from stepin.findings import ROUTER, Findings


@dataclass(frozen=True)
class Answer:
    verdict: str  # confirmed, refuted or undecided; "unconfirmed" when there were no fresh episodes
    deploy: bool
    policy: str
    rule: str
    gain: float
    low: float
    high: float
    reviews: float
    headline: str
    sentences: tuple[str, ...]


@dataclass(frozen=True)
class Units:
    """A yes-or-no outcome reads best in percentage points, and any other to a hundredth of its spread."""

    is_rate: bool
    decimals: int

    @classmethod
    def of(cls, findings: Findings) -> "Units":
        outcomes = findings.log.outcomes(findings.table["outcome"].iloc[0])
        known = outcomes[np.isfinite(outcomes)]
        decimals = max(2 - math.floor(math.log10(known.std() if np.ptp(known) else 1.0)), 0)
        return cls(bool(np.isin(known, (0, 1)).all()), decimals)

    @property
    def scale(self) -> float:
        return 100.0 if self.is_rate else 1.0

    @property
    def suffix(self) -> str:
        return " points" if self.is_rate else ""

    def change(self, value: float) -> str:
        if value is None or math.isnan(value):
            return "n/a"
        return f"{value * 100:+z.1f}" if self.is_rate else f"{value:+z,.{self.decimals}f}"

    def level(self, value: float) -> str:
        return f"{value:.1%}" if self.is_rate else f"{value:z,.{self.decimals}f}"

    def ranged(self, value: float, low: float, high: float) -> str:
        return f"{self.change(value)}{self.suffix} (95% interval {self.change(low)} to {self.change(high)})"


def answer(findings: Findings, confirmation: Confirmation | None = None) -> Answer:
    found = _from_log(findings) if confirmation is None else _from_fresh_episodes(findings, confirmation)
    named = [f"{arm} is {name}" for arm, name in enumerate(findings.arm_names) if name != f"arm {arm}"]
    return replace(found, sentences=(f"Arm {_series(named)}.", *found.sentences)) if len(named) > 2 else found


def _when(findings: Findings) -> str:
    """What leads into the chosen rule."""
    if as_rule(findings.candidates[findings.choice]) is None:
        return "decide by:"
    if findings.log.n_arms == 2:
        return "review a call when:"
    if re.match(r"\d+ if ", str(findings.candidates[findings.choice])):
        return "choose the arm by:"
    return "use arm 1 when:"


def _what(findings: Findings) -> str:
    outcome = findings.table["outcome"].iloc[0]
    if outcome != "outcome":
        return outcome.removeprefix("outcome_")
    return "the success rate" if Units.of(findings).is_rate else "the mean outcome"


def _series(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _price(findings: Findings, units: Units) -> str:
    prices = [f"{findings.cost * price * units.scale:g}" for price in findings.prices]
    if len(set(prices)) > 1:
        return f"At costs of {_series(prices)}{units.suffix} for a review of each arm"
    return f"At a cost of {prices[0]}{units.suffix.rstrip('s') if prices[0] == '1' else units.suffix} per review"


def _from_fresh_episodes(findings: Findings, confirmation: Confirmation) -> Answer:
    units, rivals = Units.of(findings), confirmation.to_frame().set_index("against")
    never, rule = rivals.loc["never"].to_dict(), str(findings.candidates[findings.choice])
    verdict, keeps = confirmation.verdict, never["verdict"] == "same"
    sentences = [
        "No rule was shown to be worth its reviews."
        if keeps
        else f"It changes {_what(findings)} by {units.ranged(never['gain'], never['low'], never['high'])}, from "
        f"{units.level(never['rival_value'])} to {units.level(never['value'])}, "
        f"for {never['reviews']:.2f} reviews per episode."
    ]
    nets = [
        f"{units.ranged(row['net_gain'], row['net_low'], row['net_high'])} over {name}"
        + " reviewing" * (name in ("never", "always"))
        for name, row in rivals[rivals["verdict"] != "same"].iterrows()
    ]
    opening = {"confirmed": "Confirmed", "refuted": "Refuted", "undecided": "Not confirmed"}[verdict]
    sentences.append(
        f"{opening} on {never['episodes']:,} fresh episodes per policy. "
        f"{_price(findings, units)}, it nets {_series(nets)}."
    )
    if not keeps:
        origin = (
            "was learned from the log" if findings.choice == ROUTER else f"is the written policy {findings.choice!r}"
        )
        sentences.append(
            f"The rule {origin}; the log predicted {units.ranged(findings.gain.value, *findings.gain.interval())}."
        )
    deploy = verdict == "confirmed" and not keeps
    if keeps:
        headline = (
            "Keep running without review:"
            if verdict != "refuted"
            else "The log's choice did worse than always reviewing:"
        )
    else:
        headline = (
            f"Deploy this rule. {_when(findings).capitalize()}"
            if deploy
            else f"Do not deploy yet. The best rule found is to {_when(findings)}"
        )
    figures = {name: never[name] for name in ("gain", "low", "high", "reviews")}
    return Answer(verdict, deploy, findings.choice, rule, headline=headline, sentences=tuple(sentences), **figures)


def _from_log(findings: Findings) -> Answer:
    units, row = Units.of(findings), findings.table.set_index("policy").loc[findings.choice].to_dict()
    # The best of several looks better than it is. An interval that holds for all of them at once allows for that.
    rivals = max(len(findings.table) - 1, 1)
    low, high = findings.gain.interval(1 - 0.05 / rivals)
    net_low, net_high = findings.net_gain.interval(1 - 0.05 / rivals)
    deploy = bool(net_low > 0 and row["trusted"])
    if not (findings.table["se"] > 0).any():
        headline = "This log cannot compare these policies, so keep the baseline:"
        sentences = [
            "Too few episodes follow them, or tell them from the baseline. Log more episodes or shadow verdicts, "
            "or use --estimator auto, which leans on a model instead."
        ]
    elif findings.choice == findings.baseline:
        headline = "Keep the baseline:"
        sentences = [f"{_price(findings, units)}, no policy has a positive estimated net gain over it."]
    else:
        headline = f"Deploy this rule in a confirming trial. {_when(findings).capitalize()}"
        if not deploy:
            headline = f"No rule is shown to pay yet. The most promising is to {_when(findings)}"
        sentences = [
            f"It changes {_what(findings)} by an estimated {units.ranged(findings.gain.value, low, high)} over "
            f"{findings.baseline!r}, for {row['reviews']:.2f} reviews per episode.",
            f"{_price(findings, units)}, it nets {units.ranged(findings.net_gain.value, net_low, net_high)}."
            if findings.cost
            else "Reviews are taken to be free; give --cost to price them.",
        ]
        if rivals > 1:
            sentences.append(
                f"It is the best of {rivals}, so the estimate leans high; the intervals are widened for that."
            )
        if row["note"]:
            sentences.append(f"Take care: {row['note']}.")
    sentences.append("Not confirmed: these figures come from the log alone, and no fresh episodes were run.")
    return Answer(
        "unconfirmed",
        deploy,
        findings.choice,
        row["rule"],
        findings.gain.value,
        low,
        high,
        row["reviews"],
        headline,
        tuple(sentences),
    )
