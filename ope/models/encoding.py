"""The one feature encoder. It turns numbers and categories into a numeric matrix, for nuisance models and routers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints
from ope.files.cells import as_numbers, distinct_texts
from ope.tuning import TUNING

_NUMBER, _MISSING, _UNLISTED = -1, -2, -3  # what a column encodes, if it is not the indicator of a level
_BLOCK_ROWS = 1024  # so that a block's temporary arrays stay in the processor's cache


@dataclass(frozen=True)
class Field:
    """How one feature is encoded. Saved routers store these attributes by name, so none may be renamed."""

    name: str
    levels: tuple[str, ...] | None  # the categories that get an indicator column; None for a numeric feature
    has_gaps: bool  # whether missing values get an indicator column
    centre: float = 0.0
    spread: float = 1.0  # 0 for a constant number, which gets no column

    @classmethod
    def fit(cls, name: str, column: pd.Series) -> "Field":
        """Choose columns for a nuisance model. An indicator needs enough rows both with and without it."""

        def informative(count: int) -> bool:
            return TUNING.min_rows_per_level <= int(count) <= len(column) - TUNING.min_rows_per_level

        if isinstance(column.dtype, pd.CategoricalDtype):
            codes = column.cat.codes.to_numpy()
            counts = np.bincount(codes[codes >= 0])
            commonest = np.argsort(-counts, kind="stable")[: TUNING.max_levels]
            levels = column.cat.categories[[code for code in commonest if informative(counts[code])]]
            return cls(name, tuple(levels), informative(len(codes) - counts.sum()))
        values = column.to_numpy(dtype=float)
        known = values[np.isfinite(values)]
        centre, spread = (known.mean(), known.std()) if known.size and np.ptp(known) > 0 else (0.0, 0.0)
        return cls(name, None, informative(len(values) - len(known)), centre, spread)

    @property
    def columns(self) -> list[int]:
        """What each of its columns encodes: a level's index, `_NUMBER` or `_MISSING`."""
        own = list(range(len(self.levels))) if self.levels is not None else [_NUMBER] if self.spread else []
        return [*own, _MISSING] if self.has_gaps else own

    def values(self, column: pd.Series, unlisted: float = _UNLISTED) -> Floats:
        """Return each cell as a number or as the index of its level, with NaN if it is missing, shape [rows].

        A category that is not among the levels becomes `unlisted`. By default it then sets no indicator.
        """
        if self.levels is None:
            numbers = as_numbers(column).values
            return np.where(np.isfinite(numbers), numbers, np.nan)
        codes, texts = distinct_texts(column)
        index = pd.Index(self.levels, dtype="str").get_indexer(texts)
        return np.where(texts == "", np.nan, np.where(index < 0, unlisted, index)).take(codes)


@dataclass(frozen=True)
class Encoder:
    """Standardizes numbers, and makes indicators for common categories and for missing values.

    Free text and rarer categories get no columns here. `ope.text` encodes those.
    """

    fields: tuple[Field, ...]

    @classmethod
    def fit(cls, features: pd.DataFrame) -> "Encoder":
        """Choose the columns for a nuisance model from its training rows."""
        fields = (Field.fit(str(name), column) for name, column in features.items())
        return cls(tuple(field for field in fields if field.columns))

    @property
    def names(self) -> tuple[str, ...]:
        """The features that it reads."""
        return tuple(field.name for field in self.fields)

    @cached_property
    def field_of_column(self) -> Ints:
        """The index of the field that each encoded column comes from, shape [columns]."""
        return np.repeat(np.arange(len(self.fields)), [len(field.columns) for field in self.fields])

    @cached_property
    def _layout(self) -> Floats:
        layout = [(kind, field.centre, field.spread or 1.0) for field in self.fields for kind in field.columns]
        return np.array(layout).reshape(-1, 3).T

    def expand(self, values: Floats) -> Floats:
        """Turn the fields' `values`, shape [rows, fields], into the encoded matrix, shape [rows, columns]."""
        (kind, centre, spread), repeated = self._layout, values[:, self.field_of_column]
        matrix = (repeated == kind).astype(float)
        numbers, missing = kind == _NUMBER, kind == _MISSING
        standard = (repeated[:, numbers] - centre[numbers]) / spread[numbers]
        matrix[:, numbers] = np.where(np.isnan(standard), 0.0, standard).clip(-TUNING.outlier_sds, TUNING.outlier_sds)
        matrix[:, missing] = np.isnan(repeated[:, missing])
        return matrix

    def transform(self, features: pd.DataFrame, *extra: np.ndarray) -> Floats:
        """Encode the features, and append the `extra` columns as they are. Returns shape [rows, columns]."""
        features = features.reindex(columns=list(self.names))  # one file of a log may lack a feature
        values = np.empty((len(self.fields), len(features)))
        for k, field in enumerate(self.fields):
            values[k] = field.values(features[field.name])
        width = len(self.field_of_column)
        matrix = np.empty((len(features), width + len(extra)))
        for start in range(0, len(matrix), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            matrix[block, :width] = self.expand(values[:, block].T)
            for k, column in enumerate(extra):
                matrix[block, width + k] = column[block]
        return matrix
