"""The test for a trend in outcomes over a trial.

If the agent changed while the trial ran, a gain is an average over agents that no longer exist.
"""

import numpy as np

from ope.diagnostics import Code
from ope.errors import warn
from ope.inference.clusters import Clusters
from ope.log.model import Log
from ope.log.order import known_order
from ope.tuning import TUNING


def drift_note(log: Log, outcome: str, clusters: Clusters) -> list[str]:
    """Regress the outcome on the order of the episodes. If the slope is clear, warn and return [message], else []."""
    results, order = log.outcomes(outcome), known_order(log)
    known = np.isfinite(results)
    if order is None or known.sum() < TUNING.min_episodes_for_drift or np.ptp(results[known]) == 0:
        return []
    results, order = results[known], order[known]
    # Position runs from -1/2 to 1/2, so the slope is the change from the first episode to the last.
    position = np.argsort(np.argsort(order, kind="stable")) / (len(order) - 1) - 0.5
    change = clusters.select(known).estimate(position * (results - results.mean()) / position.var())
    if not change.p_value < TUNING.drift_level:
        return []
    note = (
        f"{log.source}: from its first episodes to its last, {outcome} moves by {change.value:+.3g} "
        f"(se {change.se:.2g}). If that is the order in which they ran, the gains are averages over a changing agent, "
        "and may not hold now. Evaluate only the latest episodes."
    )
    warn(Code.DRIFT, note)
    return [note]
