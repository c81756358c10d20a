"""Meeting budgets, by raising the thresholds that a fitted learner's gains must exceed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ope.arrays import Floats, Ints
from ope.errors import LogError
from ope.models.fit import Fit
from ope.tuning import TUNING
from ope.workers import in_parallel
from policies.learning.spending import Spending
from policies.learning.training_set import FittedLearner
from policies.learning.tuning import LEARNING
from policies.routers.models import Model, best_arms, mix_arms
from policies.utility import REVIEWS

_WIDENINGS, _BISECTIONS, _RELATIVE_TOLERANCE = 12, 16, 0.002


@dataclass(frozen=True)
class OperatingPoint:
    """A fitted learner, with the cost thresholds that a treatment's gain must exceed.

    Each decision uses `lower_thresholds` with probability `share`, and otherwise `thresholds`. `multiplier` is the
    Lagrange multiplier that led to `thresholds`.
    """

    fitted: FittedLearner
    thresholds: Floats
    lower_thresholds: Floats
    share: float = 0.0
    multiplier: float = 0.0

    @cached_property
    def _arms(self) -> tuple[Ints, Ints]:
        arms = self.fitted.arms(self.thresholds)
        return arms, self.fitted.arms(self.lower_thresholds) if self.share else arms

    @property
    def probabilities(self) -> Floats:
        """The probabilities of the arms on the log's eligible rows, shape [rows, arms]."""
        return mix_arms(*self._arms, self.share, len(self.thresholds) + 1)

    def spends(self, spending: Spending) -> float:
        """Return what it would have spent per episode on the logged decisions."""
        strict = spending.on_logged_decisions(self._arms[0])
        return strict + self.share * (spending.on_logged_decisions(self._arms[1]) - strict) if self.share else strict

    def model(self) -> Model:
        return self.fitted.model(self.thresholds, self.lower_thresholds, self.share)


@dataclass(frozen=True)
class Budgets:
    """Limits on the means per episode of some quantities. Both mappings are by the quantity's name."""

    spending: Mapping[str, Spending]
    limits: Mapping[str, float]

    def multipliers(self, net_gains: Floats) -> dict[str, float]:
        """Return the Lagrange multipliers at which taking the best arm on each row would about meet the limits.

        `net_gains` has shape [rows, treatments]. With several limits, each multiplier is found in turn, a few times.
        """
        found = dict.fromkeys(self.limits, 0.0)
        for name in list(self.limits) * (1 if len(self.limits) == 1 else 3):
            spending, log = self.spending[name], self.spending[name].log
            gains = net_gains - sum(found[other] * self._charges(other) for other in found if other != name)
            gains, allowed = gains[log.eligible], log.possible[log.eligible]
            charges = np.broadcast_to(self._charges(name), net_gains.shape)[log.eligible]

            def spends(multiplier: float) -> float:
                return spending.on_logged_decisions(best_arms(gains - multiplier * charges, allowed))  # noqa: B023

            start = first_guess(gains, spending.extra)
            found[name] = _bracket(lambda multiplier: spends(multiplier) > self.limits[name], start, 8)[1]  # noqa: B023
        return found

    def _charges(self, name: str) -> Floats:
        return self.spending[name].extra + self.spending[name].variation

    def thresholds(self, multipliers: Mapping[str, float]) -> Floats:
        """Return what the multipliers add to each treatment's threshold, shape [treatments]."""
        return np.sum([multipliers[name] * self.spending[name].extra for name in self.limits], axis=0)

    def direction(self, multipliers: Mapping[str, float], gains: Floats) -> Floats:
        """Return the direction in which to raise the thresholds, on a scale at which about 1 should meet the limits."""
        if any(multipliers.values()):
            return self.thresholds(multipliers)
        return self.thresholds({name: first_guess(gains, self.spending[name].extra) for name in self.limits})

    def excess(self, point: OperatingPoint) -> float:
        """Return the most that the point is over any limit on the logged decisions, as a share of that limit."""
        pairs = ((point.spends(self.spending[name]), limit) for name, limit in self.limits.items())
        return max((spent - limit) / (abs(limit) or 1.0) for spent, limit in pairs)

    def tighten(self, fitted: FittedLearner, costs: Floats, direction: Floats, start: float) -> OperatingPoint:
        """Return the most generous operating point that keeps the limits on logged decisions, or else the strictest.

        Its thresholds are `costs` plus a multiplier times `direction`, and `start` is a first guess at the multiplier.
        If the spending jumps past a limit, as a tree's does, the result mixes the points on either side of the jump.
        """

        def at(multiplier: float) -> OperatingPoint:
            thresholds = costs + multiplier * direction
            return OperatingPoint(fitted, thresholds, thresholds, 0.0, multiplier)

        generous, strict = map(at, _bracket(lambda each: self.excess(at(each)) > 1e-12, start, _BISECTIONS))
        over, under = self.excess(generous), -self.excess(strict)
        if over <= 0 or under <= _RELATIVE_TOLERANCE:
            return strict
        return replace(strict, lower_thresholds=generous.thresholds, share=round(under / (under + over), 4))

    def check(self) -> None:
        """Raise `LogError` if a limit is below what the cheapest arms would spend."""
        for name, limit in self.limits.items():
            spending = self.spending[name]
            if (least := spending.least) > limit * (1 + 1e-9):
                cause = f"has {least:.3g} mandatory reviews per episode, which a router must keep"
                if name != REVIEWS:
                    cheapest = spending.log.arms.label(int(spending.means.argmin()))
                    cause = f"even the cheapest, {cheapest}, leaves a {name} of about {least:.3g} per episode"
                raise LogError(f"{spending.log.source}: {cause}, but the budget is {limit:g}. Raise the budget.")

    def meet(self, fit: Fit, free: list[OperatingPoint], direction: Floats) -> list[OperatingPoint]:
        """Tighten the whole log's operating point, which is first, until it would keep the limits once deployed.

        An arm changes which decisions follow it. So this estimates the router's own spending, corrects the limits on
        the logged decisions, and repeats. If they bind, the folds' points are held to the same corrected limits.
        """
        point, costs, corrected = free[0], free[0].thresholds, self
        for _ in range(LEARNING.budget_corrections):
            shares = {name: self._share_allowed(name, fit, point) for name in self.limits}
            least = min(shares.values())
            if least == np.inf or abs(least - 1) <= _RELATIVE_TOLERANCE or (point.multiplier == 0 and least > 1):
                break
            limits = {name: point.spends(self.spending[name]) * min(share, 1e6) for name, share in shares.items()}
            corrected = replace(self, limits={name: limits[name] or self.limits[name] for name in limits})
            point = corrected.tighten(point.fitted, costs, direction, point.multiplier or 1.0)
        if point.multiplier == 0:
            return free
        if min(self.excess(point), corrected.excess(point)) > LEARNING.budget_tolerance:
            asked = ", ".join(f"{name} {limit:g}" for name, limit in self.limits.items())
            source = next(iter(self.spending.values())).log.source
            raise LogError(f"{source}: no router was found that keeps the budget ({asked}). Loosen the limits.")
        return [
            point,
            *in_parallel(lambda each: corrected.tighten(each.fitted, costs, direction, point.multiplier), free[1:]),
        ]

    def _share_allowed(self, name: str, fit: Fit, point: OperatingPoint) -> float:
        """Return limit / estimated spending once deployed. The limit is lowered if that estimate has a large error."""
        spending, log = self.spending[name], self.spending[name].log
        probabilities = np.eye(1, log.n_arms).repeat(len(log.rows), axis=0)
        probabilities[log.eligible] = point.probabilities
        estimate = spending.once_deployed(fit, probabilities)
        relative_error = np.nan_to_num(estimate.se / max(estimate.value, 1e-12))
        aim = self.limits[name] * min(1.0, (1 + LEARNING.budget_tolerance) / (1 + LEARNING.budget_z * relative_error))
        spent = estimate.value
        if log.regimes is not None or log.n_arms - 1 > TUNING.few_treatments:
            # No blip model is fitted, and few long episodes follow a new router, so the weighted total can be too low.
            spent = max(spent, point.spends(spending))
        return aim / spent if spent > 0 else np.inf


def first_guess(gains: Floats, extra: Floats) -> float:
    """Return a multiplier of the right order: a typical gain over the range of the arms' amounts."""
    return float(np.abs(gains).mean() or 1.0) / float(np.ptp(np.r_[0, extra]) or 1.0)


def _bracket(is_over: Callable[[float], bool], start: float, bisections: int) -> tuple[float, float]:
    """Return two close multipliers, of which only the lower `is_over`. If 0 is not, both are 0."""
    if not is_over(0.0):
        return 0.0, 0.0
    low, high = 0.0, start
    for _ in range(_WIDENINGS):
        if not is_over(high):
            break
        low, high = high, 4 * high
    else:
        return high, high
    for _ in range(bisections):
        low, high = (middle, high) if is_over(middle := (low + high) / 2) else (low, middle)
    return low, high
