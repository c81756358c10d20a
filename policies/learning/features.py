"""What a router may read and do: its feature encoder and its action mask, both fitted to the training log."""

import numpy as np
import pandas as pd

from ope.errors import LogError
from ope.log.model import Log
from ope.models.encoding import Field
from ope.support import describe_rows
from ope.tuning import TUNING
from policies.learning.tuning import LEARNING
from policies.routers.encoding import RouterEncoder
from policies.rules.branching import fitted_to
from policies.rules.conditions import Condition, Constant
from policies.rules.parsing import parse_condition

_MAX_MASK_LEAVES = 12


def fit_encoder(features: pd.DataFrame) -> RouterEncoder:
    """Choose the columns that a router reads.

    Ids and free text have no common category, so they are left out. So is a name with a backtick, which no rule could
    quote.
    """
    fields = (_fit_field(str(name), column) for name, column in features.items())
    return RouterEncoder(tuple(field for field in fields if field.levels != () and "`" not in field.name))


def _fit_field(name: str, column: pd.Series) -> Field:
    """Unlike `Field.fit`, this sorts the levels so that rules read well, and counts rare categories as missing."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        counts = column.value_counts(sort=False)
        common = counts[counts >= TUNING.min_rows_per_level].nlargest(LEARNING.max_levels)
        levels = tuple(sorted(map(str, common.index)))
        return Field(name, levels, bool(len(column) - common.sum() >= TUNING.min_rows_per_level))
    known = column[np.isfinite(column)].to_numpy(dtype=float)
    centre, spread = (float(known.mean()), float(known.std())) if len(known) else (0.0, 0.0)
    return Field(name, None, len(column) - len(known) >= TUNING.min_rows_per_level, centre, spread or 1.0)


def where_forbidden(log: Log, arm: int) -> Condition:
    """Return a condition that holds on exactly those eligible rows where the design rules out the arm."""
    rows = log.eligible & ~log.possible[:, arm]
    if not rows.any() or rows.sum() == log.eligible.sum():
        return Constant(bool(rows.any()))
    text, exact = describe_rows(log, rows)
    if text is not None and exact:
        return parse_condition(text)
    frame = log.eligible_covariates
    condition = fitted_to(frame, rows[log.eligible].astype(int), _MAX_MASK_LEAVES)(1)
    if (condition.holds(frame) != rows[log.eligible]).any():
        raise LogError(
            f"{log.source}: arm {arm} has probability 0 on {rows.sum():,} eligible rows. No short rule describes those "
            "rows, so a router could not avoid the arm there. Add a feature that marks them, or make them ineligible."
        )
    return condition
