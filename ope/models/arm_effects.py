"""How each of many arms differs from the others: an additive model of random effects.

A regression with a coefficient for each arm and feature would take time that grows with the square of the number of
arms, or faster. Here each term is a table of shrunken means, with a column for each arm, so the time is linear.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ope.arrays import Floats, Ints
from ope.tuning import TUNING


@dataclass(frozen=True)
class _Term:
    """A constant, a slope on one input, or a constant for each bin of one input. Each arm has its own."""

    column: int | None = None
    edges: Floats | None = None  # between the bins; None for a slope
    centre: float = 0.0

    @property
    def n_cells(self) -> int:
        return 1 if self.edges is None else len(self.edges) + 1

    def read(self, inputs: Floats) -> tuple[Ints, Floats]:
        """Return each row's cell, and the value that its coefficient is multiplied by. Both have shape [rows]."""
        cell, value = np.zeros(len(inputs), dtype=np.int64), np.ones(len(inputs))
        if self.column is None:
            return cell, value
        if self.edges is None:
            return cell, inputs[:, self.column] - self.centre
        return np.searchsorted(self.edges, inputs[:, self.column]), value


@dataclass(frozen=True)
class ArmEffects:
    """The terms that the data support, each with its table of coefficients, shape [cells, arms]."""

    n_arms: int
    tables: tuple[tuple[_Term, Floats], ...]

    @classmethod
    def fit(
        cls, inputs: Floats, arm: Ints, n_arms: int, residual: Floats, weight: Floats, n_categorical: int = 0
    ) -> "ArmEffects":
        """Fit what a model that treats the arms alike has left unexplained.

        Args:
            inputs: Shape [rows, columns]. The last `n_categorical` columns number categories from 0.
            arm: The arm drawn, shape [rows].
            n_arms: The number of arms.
            residual: Shape [rows].
            weight: Shape [rows].
            n_categorical: See `inputs`.
        """
        weight = weight / (weight.mean() if weight.any() else 1)

        def estimate(term: _Term) -> tuple[float, Floats, Floats]:
            """Return the evidence for a term, its table, and its fitted values."""
            cell, value = term.read(inputs)
            cell = cell * n_arms + arm
            z, table = _shrunken_means(cell, term.n_cells * n_arms, weight * value * residual, weight * value**2)
            return z, table.reshape(-1, n_arms), table[cell] * value

        _, table, fitted = estimate(_Term())
        tables, residual = [(_Term(), table)], residual - fitted
        terms = list(_terms(inputs, n_categorical))
        evidence = np.array([estimate(term)[0] for term in terms])
        for k in np.argsort(-evidence, kind="stable")[: np.count_nonzero(evidence > TUNING.arm_effect_z)]:
            z, table, fitted = estimate(terms[k])  # again, since a stronger term may have explained the same thing
            if z > TUNING.arm_effect_z:
                tables.append((terms[k], table))
                residual -= fitted
        return cls(n_arms, tuple(tables))

    def predict(self, inputs: Floats) -> Floats:
        """Return each arm's departure from the shared model, shape [rows, arms]."""
        effects = np.zeros((len(inputs), self.n_arms))
        for term, table in self.tables:
            cell, value = term.read(inputs)
            effects += value[:, None] * table[0] if term.edges is None else table[cell]
        return effects


def _terms(inputs: Floats, n_categorical: int) -> Iterator[_Term]:
    for column, values in enumerate(inputs.T):
        if not len(values) or np.ptp(values) == 0:
            continue
        if column >= inputs.shape[1] - n_categorical:
            yield _Term(column, np.arange(values.max()) + 0.5)
            continue
        yield _Term(column, None, float(values.mean()))
        for bins in TUNING.arm_effect_bins:
            edges = np.unique(np.quantile(values[:10_000], np.linspace(0, 1, bins + 1)[1:-1], method="lower"))
            if len(edges) > 2:  # with fewer, the slope does as well
                yield _Term(column, edges)


def _shrunken_means(cell: Ints, n_cells: int, signal: Floats, size: Floats) -> tuple[float, Floats]:
    """Return the z-score of the variance between cells, and each cell's mean shrunk by empirical Bayes, shape [cells].

    A cell's plain mean is its sum of `signal` over its sum of `size`. The variance comes from the products of pairs
    of rows in the same cell, which have mean 0 if the cells do not differ.
    """
    sums, squares, sizes, squared_sizes = (
        np.bincount(cell, each, n_cells) for each in (signal, signal**2, size, size**2)
    )
    products, pairs = (sums**2 - squares).sum(), (sizes**2 - squared_sizes).sum()
    spread = 2 * (squares @ squares - (signal**4).sum())
    if products <= 0 or spread <= 0:
        return 0.0, np.zeros(n_cells)
    noise = squares.sum() / sizes.sum()
    return float(products / np.sqrt(spread)), sums / (sizes + noise * pairs / products)
