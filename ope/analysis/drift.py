"""Whether results trend over a trial. A gain is then an average over an agent that no longer exists."""

import numpy as np

from ope.diagnostics import Code
from ope.errors import warn
from ope.inference.clusters import Clusters
from ope.log.model import Log
from ope.log.order import known_order

_LEAST_EPISODES, _LEVEL = 200, 1e-4


def drift_note(log: Log, outcome: str, clusters: Clusters) -> list[str]:
    results, order = log.outcomes(outcome), known_order(log)
    known = np.isfinite(results)
    if order is None or known.sum() < _LEAST_EPISODES or np.ptp(results[known]) == 0:
        return []
    results, order = results[known], order[known]
    place = np.argsort(np.argsort(order, kind="stable")) / (len(order) - 1) - 0.5
    change = clusters.select(known).estimate(place * (results - results.mean()) / place.var())
    if not change.p_value < _LEVEL:
        return []
    note = (
        f"{log.source}: from its first episodes to its last, {outcome} moves by {change.value:+.3g} "
        f"(se {change.se:.2g}). If that is the order in which they ran, the gains are averages over a changing agent, "
        "and may not hold now. Score the latest episodes alone."
    )
    warn(Code.DRIFT, note)
    return [note]
