"""Repair features that were rounded across a regime's threshold when they were logged.

An agent that saw a risk of 0.30000000000000004 reviews under `risk > 0.3`, and its log may say 0.3. Read as it stands,
that row has an arm which its regime could not have chosen.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from ope.arrays import Bools, at_arm
from ope.diagnostics import Code, Diagnostic
from ope.errors import shown
from ope.log.model import Log
from ope.log.targets import columns_read, target_probabilities
from ope.policy import Policy
from ope.tuning import TUNING

_DIGITS = 6  # the significant digits that a 32-bit float keeps


def undo_rounding(log: Log, name: str, policy: Policy, own_rows: Bools) -> Log:
    """Move features by a rounding error, where that explains an arm which the regime could not otherwise have chosen.

    A value is moved on every row that has it, whichever regime met it. If the regime's arms put one value on both sides
    of the threshold, only the unexplained rows can be moved. Whole numbers are exact, so they are never moved.

    Args:
        log: The log.
        name: The regime's name, which becomes the subject of the warning.
        policy: The regime.
        own_rows: Marks the rows of the episodes that followed it.

    Returns:
        The repaired log with a `rounded_feature` warning, or `log` itself if no row can be explained.
    """

    def unexplained(rows: pd.DataFrame) -> Bools:
        return own_rows & (at_arm(target_probabilities(name, policy, replace(log, rows=rows)), log.arm) == 0)

    rows, ambiguous = log.rows, np.zeros(len(log.rows), dtype=bool)
    for by_value in (True, False):
        for column in rows[sorted(columns_read(policy, log))].select_dtypes(float):
            for factor in (1, 1 + 10.0**-_DIGITS, 1 - 10.0**-_DIGITS):
                values, before = rows[column], unexplained(rows)
                suspects = [value for value in values[before].unique() if np.isfinite(value) and value % 1]
                moves = {value: float(f"{value:.{_DIGITS}g}") * factor for value in suspects}
                moved = values.map(moves).fillna(values)
                after = unexplained(rows.assign(**{column: moved})) if moves else before
                chosen = ~values.isin(values[after]).to_numpy() if by_value else before & ~after
                rows = rows.assign(**{column: values.mask(chosen, moved)})
                ambiguous |= chosen & (not by_value)
    if rows.equals(log.rows):
        return log
    message = (
        f"{log.source}: a feature lies on a threshold of the regime {shown(name)}, and the arms show that it was "
        "rounded from the other side. It is read as lying on that side. If the regime really used >= for >, or the "
        "reverse, correct it."
    )
    log = replace(log, rows=rows, warnings=(*log.warnings, Diagnostic(Code.ROUNDED_FEATURE, message, name)))
    affected, own = (len(np.unique(log.episode_of_row[each])) for each in (ambiguous, own_rows))
    if affected <= TUNING.max_ambiguous_share * own:
        return log
    message = (
        f"a feature was rounded onto a threshold of the regime {shown(name)} from both sides, so what that regime "
        "would have done in the other episodes is not known"
    )
    fault = Diagnostic(Code.PROPENSITY_MISMATCH, message, remedy="log the feature with all its digits")
    return replace(log, faults=(*log.faults, fault))
