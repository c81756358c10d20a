"""A one-sided limit, as used by the caps of `train` and by a plan's vetoes."""

from typing import NamedTuple


class Limit(NamedTuple):
    """A limit on a quantity. It is stated in the quantity's own sign, whichever direction is better."""

    quantity: str
    side: int  # 1 if the quantity must stay above the bound, and -1 if below
    bound: float

    def breach(self, low: float, high: float) -> str | None:
        """Return None if the whole interval is within the limit, and otherwise a description of the failure."""
        worst, best = (low, high) if self.side > 0 else (high, low)
        if self.side * (worst - self.bound) >= 0:
            return None
        verb = "is" if self.side * (best - self.bound) < 0 else "may be"
        side = "below" if self.side > 0 else "above"
        return f"its {self.quantity} ({low:.4g} to {high:.4g}) {verb} {side} {self.bound:g}"
