"""One column at a time, from cells to typed values, refusing what cannot be read."""

from collections import Counter
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Floats, Ints
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, listed, shown
from ope.files.cells import (
    MISSING,
    Numbers,
    as_categories,
    as_numbers,
    as_text,
    categories_from,
    distinct_texts,
    parse_number,
    spelling_concern,
    table_decimal_marks,
)
from ope.files.table import Table

_MOSTLY = 0.9
_TEXT_SAMPLE = 1000
_FEW_VALUES = 100  # a column with more holds ids or prose, where look-alikes mean nothing


class Parser:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.cells = table.cells
        self.concerns: list[Diagnostic] = []

    @cached_property
    def _marks(self) -> set[str]:
        return table_decimal_marks(self.cells)

    def cell(self, name: str, position: int) -> str:
        text = as_text(self.cells[name].iloc[[position]]).iloc[0]
        return shown(text) if text else "empty"

    def require(self, name: str, meaning: str) -> None:
        if name not in self.cells:
            raise LogError(
                f"{self.table.source}: has no {shown(name)} column, which {meaning}. Add it, or name yours with "
                f"--map THEIRS={name}. Its columns are {listed(self.cells.columns, limit=20)}."
            )

    def labels(self, name: str) -> pd.Series:
        codes, texts = distinct_texts(self.cells[name])
        if texts.str.fullmatch(r"(\d+(\.0)?)?").all():  # whole numbers that passed through floats, as pandas saves them
            texts = texts.str.removesuffix(".0")
        return categories_from(codes, texts, self.cells.index)

    def verdicts(self, name: str) -> pd.Series:
        codes, spellings = distinct_texts(self.cells[name])
        words = spellings.str.normalize("NFKC").str.lower()
        words = words.where(~words.isin(MISSING), "").str.rstrip(".!").str.strip()
        return categories_from(codes, words.where(words != "approved", "approve"), self.cells.index)

    def numbers(self, name: str, wanted: str = "a number") -> Floats:
        """Finite numbers, with NaN for missing ones."""
        numbers = self._unambiguous(name, as_numbers(self.cells[name], self._marks, letters=True))
        self.table.refuse(
            numbers.unreadable | np.isinf(numbers.values),
            lambda row: f"{name} is {self.cell(name, row)}, which is not {wanted}. Correct the cell.",
        )
        return numbers.values

    def free(self, name: str) -> Floats | pd.Series:
        """A column of unknown kind: numbers if every cell is one, and text otherwise."""
        column = self.cells[name]
        if not pd.api.types.is_numeric_dtype(column):
            codes, texts = distinct_texts(column)
            if _is_text(codes, texts):
                if len(texts) <= _FEW_VALUES and (concern := spelling_concern(texts, name)):
                    self.concerns.append(Diagnostic(Code.SIMILAR_SPELLINGS, f"{self.table.source}: {concern}"))
                return categories_from(codes, texts, column.index)
        numbers = as_numbers(column, self._marks)
        if not numbers.unreadable.any():
            return self._unambiguous(name, numbers).values
        if np.isfinite(numbers.values).sum() >= _MOSTLY / (1 - _MOSTLY) * numbers.unreadable.sum():
            row = int(np.argmax(numbers.unreadable))
            self.concerns.append(
                Diagnostic(
                    Code.MIXED_COLUMN,
                    f"{self.table.place(row)}: {name} is {self.cell(name, row)} in a column that is mostly numbers, so "
                    "the whole column is read as text. Correct or empty such cells if it should be numeric.",
                )
            )
        return as_categories(column)

    def _unambiguous(self, name: str, numbers: Numbers) -> Numbers:
        self.table.refuse(
            numbers.ambiguous,
            lambda row: (
                f"{name} is {self.cell(name, row)}, which is ambiguous: the mark may be a decimal one or "
                "may group thousands. Save numbers with a decimal point and no thousands separator."
            ),
        )
        return numbers


def _is_text(codes: Ints, texts: pd.Index) -> bool:
    """True for codes such as 007 or very long ids, and for columns that are plainly words."""
    if texts.str.fullmatch(r"0\d+|\d{16,}").any():
        return True
    sample = Counter(cell for cell in texts.take(codes[:_TEXT_SAMPLE]).tolist() if cell)
    words = [n for cell, n in sample.items() if parse_number(cell, ".") is None and parse_number(cell, ",") is None]
    return sum(words) > sample.total() / 2
