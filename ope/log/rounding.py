"""Repair features that were rounded across a regime's threshold when they were logged.

An agent that saw a risk of 0.30000000000000004 reviews under `risk > 0.3`, and its log may say 0.3. Read as it stands,
that row has an arm which its regime could not have chosen.
"""

from dataclasses import replace

import numpy as np

from ope.arrays import Bools, Floats, at_arm
from ope.diagnostics import Code, Diagnostic
from ope.errors import shown
from ope.log.model import Log
from ope.log.targets import columns_read, target_probabilities
from ope.policy import Policy

_FEATURE_ROUNDING = 1e-6  # relative, and a little above the precision of a 32-bit float


def undo_rounding(log: Log, name: str, policy: Policy, own_rows: Bools) -> Log:
    """Move features by a rounding error, where that explains an arm which the regime could not otherwise have chosen.

    Whole numbers are exact, so they are never moved.

    Args:
        log: The log.
        name: The regime's name, which becomes the subject of the warning.
        policy: The regime.
        own_rows: Marks the rows of the episodes that followed it.

    Returns:
        The repaired log with a `rounded_feature` warning, or `log` itself if no row can be explained.
    """

    def allows_arm(probabilities: Floats) -> Bools:
        return at_arm(probabilities, log.arm) > 0

    as_logged, rows = target_probabilities(name, policy, log), log.rows
    numbers = log.rows[sorted(columns_read(policy, log))].select_dtypes(float)
    unexplained, moved = own_rows & ~allows_arm(as_logged), np.zeros(len(rows), dtype=bool)
    for factor in (1 + _FEATURE_ROUNDING, 1 - _FEATURE_ROUNDING):
        nudged = numbers.where(numbers == numbers.round(), numbers * factor)
        if_nudged = target_probabilities(name, policy, replace(log, rows=log.rows.assign(**nudged)))
        to_move = unexplained & allows_arm(if_nudged)
        if to_move.any() and allows_arm(if_nudged)[own_rows].all():
            # Every value on the threshold was rounded the same way, so move those of the other regimes too.
            to_move = (if_nudged != as_logged).any(axis=1)
        rows = rows.assign(**{column: rows[column].mask(to_move, nudged[column]) for column in numbers})
        unexplained, moved = unexplained & ~to_move, moved | to_move
    if not moved.any():
        return log
    message = (
        f"{log.source}: on {moved.sum():,} rows, a feature lies on a threshold of the regime {shown(name)}, and the "
        "arms show that it was rounded from the other side. It is read as lying on that side. If the regime really "
        "used >= for >, or the reverse, correct it."
    )
    return replace(log, rows=rows, warnings=(*log.warnings, Diagnostic(Code.ROUNDED_FEATURE, message, name)))
