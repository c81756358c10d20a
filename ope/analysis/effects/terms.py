"""The rows on which an effect is estimated, and the groups or moderator terms into which it is split."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ope.analysis.formulas import design_matrix, independent_columns, orthogonalize
from ope.arrays import Bools, Floats, Ints
from ope.diagnostics import Diagnostic
from ope.errors import LogError, shown
from ope.files.names import find_name
from ope.inference.estimate import Estimate, weighted_sum
from ope.log.model import Log
from ope.models.shadow import Shadow

MAX_GROUPS = 500
_MAX_NUMERIC_GROUPS = 30  # a number with more distinct values is split into quartiles


@dataclass(frozen=True)
class Terms:
    """How one treatment's effect is split: into groups of rows, or into the terms of a moderator formula.

    Exactly one of `group_of_row` and `moderators` is set. An overall effect is a single group.

    Attributes:
        rows: The selected rows, as a mask of shape [rows of the log]. They were randomized between the treatment and
            control, and have a result.
        names: The name of each group or term.
        group_of_row: Each row's index into `names`, shape [rows of the log]. A row whose result is missing has a group
            too. It is -1 on the rows that were not randomized between the two arms.
        moderators: The formula's design matrix, shape [selected rows, terms].
    """

    rows: Bools
    names: list[Any]
    group_of_row: Ints | None = None
    moderators: Floats | None = None

    @cached_property
    def group(self) -> Ints | None:
        """Each selected row's index into `names`, or None if the terms are moderators."""
        return None if self.group_of_row is None else self.group_of_row[self.rows]

    def matrix(self) -> Floats:
        """Return the moderators, or an indicator for each group, shape [selected rows, terms]."""
        return self.moderators if self.moderators is not None else np.eye(len(self.names))[self.group]

    def members(self, term: int) -> Bools:
        """Return the rows that are in a group, or on which a moderator is not 0, shape [selected rows]."""
        return self.moderators[:, term] != 0 if self.moderators is not None else np.asarray(self.group) == term

    def without(self, rows: Bools) -> "Terms":
        """Return the same terms with some rows no longer selected. `rows` has shape [rows of the log]."""
        moderators = None if self.moderators is None else self.moderators[~rows[self.rows]]
        return Terms(self.rows & ~rows, self.names, self.group_of_row, moderators)

    def coefficients(self, values: Floats) -> Floats:
        """Return each group's mean of the values, or their least-squares coefficients on the moderators.

        `values` has shape [selected rows, ...], and the result has shape [terms, ...]. An empty group gets 0.
        """
        if self.moderators is not None:
            return self._row_weights @ values
        means = pd.DataFrame(values).groupby(self.group).mean().reindex(range(len(self.names))).fillna(0).to_numpy()
        return means.reshape(len(self.names), *values.shape[1:])

    def extremes(self, one: Floats, other: Floats) -> Floats:
        """Return the least and greatest `coefficients`, shape [terms, 2], if each row may take either of two scores."""
        if self.moderators is None:
            return self.coefficients(np.sort([one, other], axis=0).T)
        return np.sort([self._row_weights * one, self._row_weights * other], axis=0).sum(axis=2).T

    @cached_property
    def _row_weights(self) -> Floats:
        """The weight of each selected row in each least-squares coefficient, shape [terms, selected rows]."""
        norms = np.linalg.norm(self.matrix(), axis=0) + 1e-300  # without scaling, a large column would hide the others
        return np.linalg.pinv(self.matrix() / norms) / norms[:, None]

    def estimate(self, method: Callable[["Terms"], "TermEstimates"]) -> "TermEstimates":
        """Return `method` of these terms. It is given orthogonal moderators, and its estimates are converted back."""
        if self.moderators is None:
            return method(self)
        orthogonal, triangle = orthogonalize(self.moderators)
        found, inverse = method(replace(self, moderators=orthogonal)), np.linalg.inv(triangle)
        return replace(
            found, estimates=[weighted_sum(found.estimates[k:], row[k:]) for k, row in enumerate(inverse.tolist())]
        )


@dataclass(frozen=True)
class TermEstimates:
    """One treatment's estimates, as `Distal` or `Proximal` returns them.

    Attributes:
        estimates: One for each term, before small-sample corrections.
        shadow: The shadow verdicts that were used, if any.
        diagnostics: Those that apply to every term.
        additive: True if the estimates are differences, and False if they are log ratios.
    """

    estimates: list[Estimate]
    shadow: Shadow
    diagnostics: tuple[Diagnostic, ...] = ()
    additive: bool = True


def contrast_rows(log: Log, arm: int) -> Bools:
    """Return the rows on which both this arm and control could have been drawn, shape [rows]."""
    return log.randomized & (log.propensity[:, 0] != 0) & (log.propensity[:, arm] != 0)


def contrast_weights(log: Log, arm: int) -> Floats:
    """Return the inverse-propensity weights that compare `arm` with control, shape [rows].

    With p the propensity of the drawn arm, the weight is 1 / p under `arm`, -1 / p under control, and otherwise 0.
    """
    return ((log.arm == arm).astype(float) - (log.arm == 0)) / log.drawn_propensity


def terms_for(log: Log, contrast: Bools, observed: Bools, by: str | None, moderators: str | None) -> Terms:
    """Return the terms that `by` or `moderators` asks for, on the rows that are in both masks."""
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
    group_of_row = np.where(contrast, 0, -1)
    if by is None:
        return Terms(rows, ["all"], group_of_row)
    labels = [name for name in ("task", "phase") if name in log.rows]
    group_of_row[contrast], names = groups_of(log.rows[find_name(by, labels) or log.readable(by)][contrast])
    if len(names) > MAX_GROUPS:
        raise LogError(
            f"{log.source}: {shown(by)} has {len(names):,} values, over the limit of {MAX_GROUPS}. "
            "Group by a column with fewer values."
        )
    return Terms(rows, names, group_of_row)


def groups_of(column: pd.Series) -> tuple[Ints, list[Any]]:
    """Return each row's group number, shape [rows], and the names of the groups.

    Each distinct value is a group, except that a number with many values is split into quartiles. Missing values form
    the last group.
    """
    if not isinstance(column.dtype, pd.CategoricalDtype) and column.nunique() > _MAX_NUMERIC_GROUPS:
        cuts = np.unique(np.quantile(column.dropna(), [0.25, 0.5, 0.75], method="lower"))
        quartiles = pd.Series(np.searchsorted(cuts, column), column.index).where(column.notna())
        codes, _ = pd.factorize(quartiles, sort=True)
        ranges = column.groupby(quartiles).agg(["min", "max"]).to_numpy()
        ends = set(ranges.ravel())
        digits = next(count for count in range(6, 18) if len({f"{end:.{count}g}" for end in ends}) == len(ends))
        names: list[Any] = [f"{low:.{digits}g} to {high:.{digits}g}" for low, high in ranges]
    else:
        codes, values = pd.factorize(column, sort=True)
        names = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values.tolist()]
    return np.where(codes < 0, len(names), codes), [*names, "(missing)"] if column.hasnans else names
