"""Features of any kind to a numeric matrix."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Floats
from ope.files.cells import as_categories, as_numbers

MAX_LEVELS, LEAST_ROWS_PER_LEVEL = 32, 20
_OUTLIER_SDS, _BLOCK = 4, 4096


@dataclass(frozen=True)
class _Feature:
    name: str
    scale: tuple[float, float] | None  # the mean and spread of a number that varies
    levels: tuple[str, ...] | None  # of text
    has_gaps: bool

    @classmethod
    def of(cls, name: str, column: pd.Series) -> "_Feature":
        def common(count: int) -> bool:
            return LEAST_ROWS_PER_LEVEL <= int(count) <= len(column) - LEAST_ROWS_PER_LEVEL

        if isinstance(column.dtype, pd.CategoricalDtype):
            codes = column.cat.codes.to_numpy()
            counts = np.bincount(codes[codes >= 0])
            kept = [code for code in np.argsort(-counts, kind="stable")[:MAX_LEVELS] if common(counts[code])]
            return cls(name, None, tuple(column.cat.categories[kept]), common(len(codes) - counts.sum()))
        values = column.to_numpy(dtype=float)
        known = values[np.isfinite(values)]
        scale = (known.mean(), known.std()) if known.size and np.ptp(known) > 0 else None
        return cls(name, scale, None, common(len(values) - len(known)))

    def columns(self, column: pd.Series) -> list[np.ndarray]:
        """Another part of the log may have read the column as the other kind."""
        if self.levels is not None:
            text = column if isinstance(column.dtype, pd.CategoricalDtype) else as_categories(column)
            codes, places = text.cat.codes.to_numpy(), text.cat.categories.get_indexer(list(self.levels))
            return [(codes == place) & (place >= 0) for place in places] + [codes < 0] * self.has_gaps
        values = as_numbers(column).values
        missing = ~np.isfinite(values)
        if self.scale is None:
            return [missing] * self.has_gaps
        standard = np.where(missing, 0.0, (values - self.scale[0]) / self.scale[1])
        return [np.clip(standard, -_OUTLIER_SDS, _OUTLIER_SDS)] + [missing] * self.has_gaps


class Encoding:
    """Standardized numbers, and indicators for gaps and for text values seen on enough rows.

    Ids and free text have no such value, so they drop out.
    """

    def __init__(self, features: pd.DataFrame) -> None:
        self._features = [_Feature.of(str(name), column) for name, column in features.items()]

    def matrix(self, features: pd.DataFrame, *more: np.ndarray) -> Floats:
        """With `more` columns at the end."""
        columns = [*(column for each in self._features for column in each.columns(features[each.name])), *more]
        matrix = np.empty((len(features), len(columns)))
        for start in range(0, len(matrix), _BLOCK):  # a block stays in the cache while its columns are written
            block = matrix[start : start + _BLOCK]
            for k, column in enumerate(columns):
                block[:, k] = column[start : start + _BLOCK]
        return matrix


def encode(features: pd.DataFrame, *more: np.ndarray) -> Floats:
    return Encoding(features).matrix(features, *more)
