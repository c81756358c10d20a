"""Limits that a router must be shown to keep, besides its budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import ope
from ope.errors import InputError, LogError, shown


@dataclass(frozen=True)
class Cap:
    outcome: str
    side: int  # 1 if its mean must stay above the limit, and -1 if below
    limit: float

    def breach(self, result: ope.Evaluation, router: str) -> str | None:
        low, high = result.value(router, self.outcome).interval()
        if self.side * ((low if self.side > 0 else high) - self.limit) >= 0:
            return None
        side = "below" if self.side > 0 else "above"
        return f"its {self.outcome} ({low:.4g} to {high:.4g}) may be {side} {self.limit:g}"


def caps_from(log: ope.Log, at_least: Mapping[str, float] | None, at_most: Mapping[str, float] | None) -> list[Cap]:
    caps = [
        Cap(log.outcome_name(name), side, limit)
        for side, limits in ((1, at_least), (-1, at_most))
        for name, limit in (limits or {}).items()
    ]
    for cap in caps:
        if not math.isfinite(cap.limit):
            raise InputError(f"The limit on {shown(cap.outcome)} is {cap.limit}. Give a number.")
    return caps


def harm_breach(log: ope.Log, result: ope.Evaluation, most_harm: float | None) -> str | None:
    if most_harm is None:
        return None
    row = result.to_frame().iloc[0]
    if math.isnan(row["harm_high"]) and not math.isnan(row["se"]):
        raise LogError(
            f"{log.source}: harm is bounded only for a final outcome that is 0 or 1, which {row['outcome']} is not. "
            "Pick such a one with --outcome, or use --at-least."
        )
    return None if row["harm_high"] <= most_harm else f"it may harm {row['harm_high']:.3g} of episodes"
