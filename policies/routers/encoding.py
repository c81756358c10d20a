"""How a router reads its features, from a table or from the single row of a live decision."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from ope.models.encoding import Encoder, Field
from policies.routers.text_scores import TextScores
from policies.rules.conditions import Feature


@dataclass(frozen=True)
class RouterEncoder(Encoder):
    """An encoder that treats a new category as a missing value, and refuses text in a numeric feature.

    The inputs from its `text`, if it has any, follow those of its `fields`.
    """

    text: TextScores | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The features that it reads."""
        return tuple(dict.fromkeys((*super().names, *(self.text.names if self.text else ()))))

    def inputs(self, frame: pd.DataFrame, values: Floats) -> Floats:
        """Return a model's inputs, shape [rows, columns], given the frame's `values`."""
        return self.expand(values) if self.text is None else np.hstack([self.expand(values), self.text.inputs(frame)])

    def values(self, frame: pd.DataFrame) -> Floats:
        """Return each cell as a number or as the index of its level, with NaN if missing, shape [rows, fields]."""
        if len(frame) == 1:  # A live decision, for which pandas' column operations are too slow.
            cells = dict(zip(frame.columns.tolist(), frame.to_numpy(dtype=object)[0], strict=True))
            row = [self._cell_value(field, cells.get(field.name, ...)) for field in self.fields]
            if None not in row:
                return np.array([row], dtype=float)
        return np.array([_column_values(field, frame) for field in self.fields]).reshape(len(self.fields), len(frame)).T

    def unfamiliar(self, values: Floats, inputs: Floats, among: tuple[str, ...]) -> Bools:
        """Mark the rows that have a missing value or a new category which training never saw, shape [rows].

        Only the features named in `among` are checked.
        """
        watched = [field.name in among and not field.has_gaps for field in self.fields]
        is_missing = np.asarray(np.isnan(values[:, watched]).any(axis=1))
        return is_missing if self.text is None else is_missing | self.text.unexpectedly_empty(inputs, among)

    @cached_property
    def _level_index(self) -> dict[tuple[str, str], int]:
        return {(field.name, level): k for field in self.fields for k, level in enumerate(field.levels or ())}

    def _cell_value(self, field: Field, cell: object) -> float | None:
        """Return the value of one cell, or None if it needs the general conversion. `...` is an absent column."""
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return math.nan
        if field.levels is not None:
            return self._level_index.get((field.name, cell.strip()), math.nan) if isinstance(cell, str) else None
        return cell if isinstance(cell, (int, float)) and math.isfinite(cell) else None


def _column_values(field: Field, frame: pd.DataFrame) -> Floats:
    if field.levels is not None:
        return field.values(Feature(field.name).column(frame), unlisted=np.nan)
    numbers = Feature(field.name).numbers(frame)
    return np.where(np.isfinite(numbers), numbers, np.nan)
