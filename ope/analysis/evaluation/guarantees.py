"""95% bounds on a value and a gain that use no normal approximation and no model."""

import numpy as np

from ope.analysis.evaluation.comparison import Comparison
from ope.analysis.evaluation.scoring import Scorer
from ope.arrays import Floats, Ints
from ope.errors import LogError, shown
from ope.inference.bounds import LIMITS

_ALPHA_PER_END = 0.025


def check_bounds(kind: str | None) -> None:
    if kind is not None and kind not in LIMITS:
        raise LogError(f"bounds is {shown(kind)}, but must be {' or '.join(map(repr, LIMITS))}.")


def guarantees(comparison: Comparison, kind: str, cluster: Ints) -> dict[str, float]:
    """`cluster` covers every episode: one with no outcome counts as the worst case for each end."""
    fit = comparison.policy.fit
    if fit.declared_range is None and not fit.binary:
        raise LogError(
            f"{comparison.policy.log.source}: {kind} bounds need the range that {fit.outcome} could take, which the "
            "values seen do not tell. Give it with --outcome-range LOW HIGH."
        )
    worst, best = fit.outcome_range
    span = best - worst

    def distances(scorer: Scorer) -> tuple[Floats, Floats]:
        """Non-negative scores whose means are the value's distance from the worst outcome and from the best."""
        above, below = (scorer.all_weights * np.nan_to_num(gap) for gap in (fit.totals - worst, best - fit.totals))
        return above, below

    def limit(scores: Floats, top: float) -> float:
        return LIMITS[kind](scores, cluster, top, _ALPHA_PER_END)

    above, below = distances(comparison.policy)
    low = high = np.nan
    if comparison.base is not None:
        base_above, base_below = distances(comparison.base)
        low, high = limit(above + base_below, 2 * span) - span, span - limit(below + base_above, 2 * span)
    values = {"value_bound_low": worst + limit(above, span), "value_bound_high": best - limit(below, span)}
    return {**values, "bound_low": low, "bound_high": high}
