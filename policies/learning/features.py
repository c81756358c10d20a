"""What a router may read and do: its feature encoder and its action mask, both fitted to the training log."""

from collections.abc import Container, Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from ope.diagnostics import Code
from ope.errors import LogError, PolicyError, gathered_warnings, shown, warn
from ope.log.model import Log
from ope.models.encoding import Field
from ope.support import describe_rows
from ope.text.columns import WideColumns
from ope.tuning import TUNING
from policies.learning.tuning import LEARNING
from policies.routers.encoding import RouterEncoder
from policies.rules.branching import fitted_to
from policies.rules.conditions import Condition, Constant, negation
from policies.rules.parsing import parse_condition
from policies.rules.rule import parse_rule

_MAX_MASK_LEAVES = 12


def fit_encoder(features: pd.DataFrame, wide: WideColumns) -> RouterEncoder:
    """Choose the ordinary columns that a router reads. A wide feature gets them only for its commonest values."""
    fields = (_fit_field(str(name), column, bool(wide.among([str(name)]))) for name, column in features.items())
    kept = [field for field in fields if field.levels != ()]
    # Where every episode is one decision, a caller should not have to supply a step, unless it is the only input.
    if "step" in features and features["step"].nunique() == 1 and (len(kept) > 1 or wide.among(features)):
        kept = [field for field in kept if field.name != "step"]
    return RouterEncoder(tuple(kept))


def usable_features(log: Log, names: Iterable[str], changed_by_approval: Container[str]) -> list[str]:
    """Return the features that a router can read, and warn of each one that it cannot."""
    usable = []
    for name in names:
        if "`" in name:
            because = "no rule could quote a name with a backtick. Rename it with --map."
        elif log.wide.kind(name) == "id":
            because = "it holds ids, and most rows have their own. Leave it out of --features, or name it post_NAME."
        else:
            usable += [] if name in changed_by_approval else [name]
            continue
        warn(Code.UNUSED_FEATURE, f"{log.source}: the router does not read {shown(name)}, because {because}")
    return usable


def _fit_field(name: str, column: pd.Series, is_wide: bool) -> Field:
    """Unlike `Field.fit`, this sorts the levels so that rules read well, and keeps a plain column's rare values."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        counts = column.value_counts(sort=False)
        common = counts[counts >= (TUNING.min_rows_per_level if is_wide else 1)].nlargest(TUNING.max_levels)
        levels = tuple(sorted(map(str, common.index)))
        return Field(name, levels, is_wide or bool(len(column) - common.sum() >= LEARNING.min_informative_rows))
    known = column[np.isfinite(column)].to_numpy(dtype=float)
    centre, spread = (float(known.mean()), float(known.std())) if len(known) else (0.0, 0.0)
    return Field(name, None, len(column) - len(known) >= LEARNING.min_informative_rows, centre, spread or 1.0)


def where_forbidden(log: Log, arm: int) -> Condition:
    """Return a condition that holds on exactly those eligible rows where the design rules out the arm."""
    rows = log.eligible & ~log.possible[:, arm]
    if not rows.any() or rows.sum() == log.eligible.sum():
        return Constant(bool(rows.any()))
    text, exact = describe_rows(log, rows)
    if text is not None and exact:
        return parse_condition(text)
    frame = log.eligible_covariates
    # A live trial records the rule that it deployed. If it did not explore on one side, that rule marks these rows.
    with suppress(PolicyError), gathered_warnings(pass_on=False):
        unchosen = negation(parse_rule(str(log.config.get("propensity"))).numbered(log.arms).where(arm))
        if (unchosen.holds(frame) == rows[log.eligible]).all():
            return unchosen
    condition = fitted_to(frame, rows[log.eligible].astype(int), _MAX_MASK_LEAVES)(1)
    if (condition.holds(frame) != rows[log.eligible]).any():
        raise LogError(
            f"{log.source}: {log.arms.label(arm)} has probability 0 on {rows.sum():,} eligible rows. No short rule "
            "describes those rows, so a router could not avoid the arm there. Add a feature that marks them, or make "
            "them ineligible."
        )
    return condition
