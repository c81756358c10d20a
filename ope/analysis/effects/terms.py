"""The rows that an effect is estimated on, and the groups or moderator terms that it is split into."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.formulas import design_matrix
from ope.arrays import Bools, Floats, Ints
from ope.errors import LogError, shown
from ope.files.names import find_name
from ope.inference.estimate import Estimate
from ope.log.model import Log
from ope.models.shadow import Shadow

MAX_GROUPS = 500
_MAX_NUMERIC_GROUPS = 30


@dataclass(frozen=True)
class Terms:
    rows: Bools  # those with a result
    names: list[Any]
    group_of_row: Ints | None = None  # over the whole log, results or not: an index into `names`, or -1
    moderators: Floats | None = None

    @cached_property
    def group(self) -> Ints | None:
        return None if self.group_of_row is None else self.group_of_row[self.rows]

    def matrix(self) -> Floats:
        return self.moderators if self.moderators is not None else np.eye(len(self.names))[self.group]

    def members(self, term: int) -> Bools:
        """The selected rows that bear on a term."""
        return self.moderators[:, term] != 0 if self.moderators is not None else np.asarray(self.group) == term

    def without(self, rows: Bools) -> "Terms":
        moderators = None if self.moderators is None else self.moderators[~rows[self.rows]]
        return Terms(self.rows & ~rows, self.names, self.group_of_row, moderators)

    def coefficients(self, values: Floats) -> Floats:
        """Per term, the mean or the slope of each column of values on the selected rows."""
        if self.moderators is not None:
            return np.linalg.lstsq(self.moderators, values)[0].astype(float)
        means = pd.DataFrame(values).groupby(self.group).mean().reindex(range(len(self.names))).fillna(0).to_numpy()
        return means.reshape(len(self.names), *values.shape[1:])

    def extremes(self, one: Floats, other: Floats) -> Floats:
        """[term, 2]: the least and greatest coefficient, if each row may take either of two scores."""
        if self.moderators is None:
            return self.coefficients(np.sort([one, other], axis=0).T)
        shares = np.linalg.pinv(self.moderators)
        return np.sort([shares * one, shares * other], axis=0).sum(axis=2).T


@dataclass(frozen=True)
class Found:
    estimates: list[Estimate]  # one per term
    shadow: Shadow
    doubts: tuple[str, ...] = ()
    additive: bool = True  # differences, not log ratios


def contrast_rows(log: Log, arm: int) -> Bools:
    """Rows where both this arm and control could be drawn."""
    return log.randomized & (log.propensity[:, 0] != 0) & (log.propensity[:, arm] != 0)


def independent_columns(matrix: Floats) -> list[int]:
    """The columns that are not combinations of earlier ones."""
    kept: list[int] = []
    sizes = np.linalg.norm(matrix, axis=0)
    triangle = np.asarray(np.linalg.qr(matrix / np.where(sizes > 0, sizes, 1), mode="r"))
    for k in range(matrix.shape[1]):
        if np.linalg.matrix_rank(triangle[:, [*kept, k]], tol=1e-8) > len(kept):
            kept.append(k)
    return kept


def terms_for(log: Log, contrast: Bools, observed: Bools, by: str | None, moderators: str | None) -> Terms:
    if by is not None and moderators is not None:
        raise LogError("Give --by or --moderators, not both. To combine them, put the column in the formula.")
    rows = contrast & observed
    if not rows.any():
        raise LogError(
            f"{log.source}: no row with a result was randomized between a review and control, so there is no effect "
            "to estimate. Log eligible rows with a propensity strictly between 0 and 1."
        )
    if moderators is not None:
        matrix = design_matrix(moderators, log, rows)
        redundant = matrix.columns.delete(independent_columns(matrix.to_numpy()))
        if len(redundant):
            raise LogError(
                f"{log.source}: the moderator {shown(redundant[0])} is constant or follows from the others on the "
                "randomized rows. Remove it from the formula."
            )
        return Terms(rows, list(matrix.columns), moderators=matrix.to_numpy())
    if by is None:
        return Terms(rows, ["all"], np.where(contrast, 0, -1))
    labels = [name for name in ("task", "phase") if name in log.rows]
    column = log.rows[find_name(by, labels) or log.readable(by)][contrast]
    group, names = groups_of(column)
    if len(names) > MAX_GROUPS:
        raise LogError(
            f"{log.source}: {shown(by)} has {len(names):,} values, over the limit of {MAX_GROUPS}. Use a coarser one."
        )
    group_of_row = np.full(len(rows), -1)
    group_of_row[contrast] = group
    return Terms(rows, names, group_of_row)


def groups_of(column: pd.Series) -> tuple[Ints, list[Any]]:
    """A group per value, or per quartile of a number that has many; gaps form a group of their own."""
    if not isinstance(column.dtype, pd.CategoricalDtype) and column.nunique() > _MAX_NUMERIC_GROUPS:
        cuts = np.unique(np.quantile(column.dropna(), [0.25, 0.5, 0.75], method="lower"))
        quarters = pd.Series(np.searchsorted(cuts, column), column.index).where(column.notna())
        codes, _ = pd.factorize(quarters, sort=True)
        names: list[Any] = [f"{part.min():g} to {part.max():g}" for _, part in column.groupby(quarters)]
    else:
        codes, values = pd.factorize(column, sort=True)
        names = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values.tolist()]
    return np.where(codes < 0, len(names), codes), names + ["(missing)"] * bool((codes < 0).any())
