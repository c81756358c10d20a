"""A matrix with a column for every n-gram, which is kept as a product of sparse factors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ope.arrays import Bools, Floats, Ints

Sparse = Any  # a scipy.sparse.csr_array. scipy.sparse is imported where it is used, since importing it is slow.


def selector(columns: Ints, width: int) -> Sparse:
    """Return the matrix that has a 1 in the given column of each row, or nothing where that column is -1."""
    from scipy.sparse import csr_array

    chosen = columns >= 0
    starts = np.r_[0, np.cumsum(chosen)].astype(np.int32)
    values = np.ones(starts[-1], dtype=np.float32)
    return csr_array((values, columns[chosen].astype(np.int32), starts), shape=(len(columns), width))


@dataclass(frozen=True)
class WideMatrix:
    """A product such as [rows, distinct texts] x [distinct texts, words] x [words, character n-grams].

    Multiplying the factors out would repeat each text for every row that has it, and each word's n-grams for every text
    that has it. Applying them one after another is several times as fast.
    """

    factors: tuple[Sparse, ...]

    @classmethod
    def side_by_side(cls, matrices: Sequence["WideMatrix"]) -> "WideMatrix":
        """Join the columns of matrices that have the same rows and the same number of factors."""
        from scipy.sparse import block_diag, hstack

        first, *others = zip(*(matrix.factors for matrix in matrices), strict=True)
        return cls((hstack(first, format="csr"), *(block_diag(each, format="csr") for each in others)))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    def dot(self, coefficients: np.ndarray) -> Floats:
        """Return X @ coefficients: from shape [columns, k] to [rows, k]."""
        return reduce(lambda values, factor: factor @ values, reversed(self.factors), coefficients)

    def transposed_dot(self, values: np.ndarray) -> Floats:
        """Return X' @ values: from shape [rows, k] to [columns, k]."""
        return reduce(lambda values, factor: factor.T @ values, self.factors, values)

    @cached_property
    def squared(self) -> "WideMatrix":
        """The matrix of squared entries. It is a little low where two words of one text share an n-gram."""
        return WideMatrix(tuple(factor.power(2) for factor in self.factors))

    def take(self, rows: Ints | Bools) -> "WideMatrix":
        """Return these rows. Texts and words that they do not use are dropped, so that products cost less."""
        taken = []
        for factor in self.factors[:-1]:
            part = factor[rows]
            rows = np.flatnonzero(np.bincount(part.indices, minlength=part.shape[1]))
            taken.append(part[:, rows])
        return WideMatrix((*taken, self.factors[-1][rows]))

    def without_empty_columns(self) -> tuple["WideMatrix", Ints]:
        """Return the matrix of the columns that some row uses, and the indexes of those columns."""
        last = self.factors[-1]
        columns = np.flatnonzero(np.bincount(last.indices, minlength=last.shape[1]))
        return WideMatrix((*self.factors[:-1], last[:, columns])), columns
