"""The limits that a router must be shown to keep: `at_least`, `at_most` and `most_harm`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import ope
from ope.errors import InputError, LogError, shown


@dataclass(frozen=True)
class Cap:
    """A limit on the mean of an outcome. It is stated in the outcome's own sign, whichever direction is better."""

    outcome: str
    side: int  # 1 if the mean must stay above the limit, and -1 if below
    limit: float

    def __post_init__(self) -> None:
        if not math.isfinite(self.limit):
            raise InputError(f"The limit on {shown(self.outcome)} is {self.limit}. Give a number.")

    def breach(self, result: ope.Evaluation, router: str) -> str | None:
        """Return None if the router's whole 95% interval is within the limit, and otherwise a description."""
        low, high = result.value(router, self.outcome).interval()
        if low >= self.limit if self.side > 0 else high <= self.limit:
            return None
        side = "below" if self.side > 0 else "above"
        return f"its {self.outcome} ({low:.4g} to {high:.4g}) may be {side} {self.limit:g}"


def caps_from(log: ope.Log, at_least: Mapping[str, float] | None, at_most: Mapping[str, float] | None) -> list[Cap]:
    """Return the caps that these arguments of `train` describe."""
    return [
        Cap(log.outcome_name(name), side, limit)
        for side, limits in ((1, at_least), (-1, at_most))
        for name, limit in (limits or {}).items()
    ]


def harm_breach(log: ope.Log, result: ope.Evaluation, most_harm: float | None) -> str | None:
    """Return None if the first policy's upper bound on harm is within `most_harm`, and otherwise a description."""
    if most_harm is None:
        return None
    row = result.table.iloc[0]
    if math.isnan(row["harm_high"]) and not math.isnan(row["se"]):
        raise LogError(
            f"{log.source}: harm can be bounded only for a final outcome that is 0 or 1, and {row['outcome']} is not. "
            "Pick such an outcome with --outcome, or use --at-least or --at-most."
        )
    return None if row["harm_high"] <= most_harm else f"it may harm {row['harm_high']:.3g} of episodes"
