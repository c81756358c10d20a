"""The features that a model was trained on, and how new rows are put to it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.files.cells import as_text
from ope.tuning import TUNING
from policies.rules.conditions import Feature

_MAX_LEVELS = 64
_OUTLIER_SDS = 4


@dataclass(frozen=True)
class Field:
    name: str
    levels: tuple[str, ...] | None  # the common values of a text feature; None for a number
    has_gaps: bool  # the log had enough rows with no value, or with rare text, to learn from
    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, name: str, column: pd.Series) -> "Field":
        if isinstance(column.dtype, pd.CategoricalDtype):
            counts = column.value_counts(sort=False)
            common = counts[counts >= TUNING.min_rows_per_level].nlargest(_MAX_LEVELS)
            levels = tuple(sorted(map(str, common.index)))
            return cls(name, levels, bool(len(column) - common.sum() >= TUNING.min_rows_per_level))
        known = column[np.isfinite(column)].to_numpy(dtype=float)
        centre, spread = (float(known.mean()), float(known.std())) if len(known) else (0.0, 0.0)
        return cls(name, None, len(column) - len(known) >= TUNING.min_rows_per_level, centre, spread or 1.0)

    @cached_property
    def _codes(self) -> dict[str, float]:
        return {level: float(k) for k, level in enumerate(self.levels or ())}

    def values(self, frame: pd.DataFrame) -> Floats:
        """Numbers, or the places of texts among the levels. NaN for a gap."""
        if self.levels is None:
            numbers = Feature(self.name).numbers(frame)
            return np.where(np.isfinite(numbers), numbers, np.nan)
        return as_text(Feature(self.name).column(frame)).map(self._codes).to_numpy(dtype=float)

    def value(self, cell: object) -> float | None:
        """The same for one cell, or None if it is not plainly of the right kind."""
        if self.levels is not None:
            return self._codes.get(cell.strip(), math.nan) if isinstance(cell, str) else None
        return float(cell) if isinstance(cell, (int, float)) and math.isfinite(cell) else None

    @property
    def columns(self) -> list[float]:
        """What each of its inputs marks: a level by its place, the number itself by -1, and a gap by -2."""
        return [*(range(len(self.levels)) if self.levels else [-1]), *[-2] * self.has_gaps]


@dataclass(frozen=True)
class Schema:
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Schema":
        """Ids and free text have no common value, so they drop out. So does a name that no rule could spell."""
        fields = (Field.of(str(name), column) for name, column in frame.items())
        return cls(tuple(field for field in fields if field.levels != () and "`" not in field.name))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    def values(self, frame: pd.DataFrame) -> Floats:
        """[row, field]"""
        if len(frame) == 1:  # a live decision, for which pandas' columns are too slow
            cells = dict(zip(frame.columns.tolist(), frame.to_numpy(dtype=object)[0], strict=True))
            if None not in (row := [field.value(cells.get(field.name)) for field in self.fields]):
                return np.array([row], dtype=float)
        return np.column_stack([field.values(frame) for field in self.fields])

    @cached_property
    def field_of_input(self) -> Ints:
        return np.repeat(np.arange(len(self.fields)), [len(field.columns) for field in self.fields])

    @cached_property
    def _layout(self) -> Floats:
        return np.array([(mark, field.centre, field.spread) for field in self.fields for mark in field.columns]).T

    def inputs(self, values: Floats) -> Floats:
        """Standardized numbers, and indicators."""
        (mark, centre, spread), wide = self._layout, values[:, self.field_of_input]
        gaps = np.isnan(wide)
        standard = np.where(gaps, 0.0, (wide - centre) / spread).clip(-_OUTLIER_SDS, _OUTLIER_SDS)
        return np.where(mark == -1, standard, np.where(mark == -2, gaps, wide == mark))

    def unfamiliar(self, values: Floats, among: tuple[str, ...]) -> Bools:
        """Rows with a gap or new text in one of these features, where the log had none to speak of."""
        watched = [field.name in among and not field.has_gaps for field in self.fields]
        return np.asarray(np.isnan(values[:, watched]).any(axis=1))
