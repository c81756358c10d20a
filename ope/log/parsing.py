"""Convert a table's columns to typed values, and refuse the cells that cannot be read."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats, Ints
from ope.diagnostics import Code, Diagnostic
from ope.errors import LogError, listed, shown
from ope.files.cells import MISSING, as_numbers, cell_text, distinct_texts, parse_number, spelling_warning
from ope.files.table import Table

_MOSTLY_NUMBERS = 0.9  # the share of numbers above which a column's other cells are probably mistakes
_TEXT_SAMPLE = 1000
_FEW_VALUES = 100  # a column with more values holds ids or prose, where similar spellings mean nothing
_AMBIGUOUS = (
    "which is ambiguous: the separator could be a decimal mark, or could group thousands. "
    "Save numbers with a decimal point and no thousands separator."
)


class Parser:
    """Reads the columns of one table, each by its name, and collects warnings in `diagnostics`."""

    def __init__(self, table: Table, diagnostics: Iterable[Diagnostic] = ()) -> None:
        self.table = table
        self.cells = table.cells
        self.diagnostics = list(diagnostics)

    def cell(self, name: str, position: int) -> str:
        """Return a cell for a message: its text in quotes, or the word "empty"."""
        text = cell_text(self.cells[name].iloc[position])
        return shown(text) if text else "empty"

    def refuse(self, name: str, bad: Bools, problem: str) -> None:
        """Raise LogError if the mask `bad` is true anywhere, with a message of the form "NAME is CELL, PROBLEM"."""
        spelling = self.table.spellings.get(name, name)
        self.table.refuse(bad, lambda row: f"{spelling} is {self.cell(name, row)}, {problem}")

    def warn(self, code: Code, message: str) -> None:
        """Record a warning. The caller issues it once the whole table has been read."""
        self.diagnostics.append(Diagnostic(code, message))

    def require(self, name: str, meaning: str) -> None:
        """Raise LogError if the column is absent. `meaning` says what it is for, such as "holds the arm drawn"."""
        if name not in self.cells:
            raise LogError(
                f"{self.table.source}: has no {shown(name)} column, which {meaning}. Add it, or name yours with "
                f"--map THEIRS={name}. Its columns are {listed(self.cells.columns, limit=20)}."
            )

    def labels(self, name: str) -> pd.Series:
        """Return a column of ids or labels as a categorical."""
        codes, texts = distinct_texts(self.cells[name])
        if texts.str.fullmatch(r"(\d+(\.0)?)?").all():  # pandas saves integers as floats if any is missing
            texts = texts.str.removesuffix(".0")
        return self._categorical(codes, texts)

    def verdicts(self, name: str) -> pd.Series:
        """Return a column of verdicts as a categorical in lower case, so that "Approved." reads as "approve"."""
        codes, spellings = distinct_texts(self.cells[name])
        words = spellings.str.normalize("NFKC").str.lower()
        words = words.where(~words.isin(MISSING), "").str.rstrip(".!").str.strip()
        return self._categorical(codes, words.where(words != "approved", "approve"))

    def numbers(self, name: str, wanted: str = "a number") -> Floats:
        """Return a column of finite numbers, shape [rows], with NaN for missing values. Anything else is refused."""
        values, unreadable, ambiguous = as_numbers(self.cells[name], self.table.decimal_marks, letters=True)
        self.refuse(name, ambiguous, _AMBIGUOUS)
        self.refuse(name, unreadable | np.isinf(values), f"which is not {wanted}. Correct the cell.")
        return values

    def numbers_or_text(self, name: str) -> Floats | pd.Series:
        """Return a column of unknown type: as numbers if every cell is one, and otherwise as a categorical."""
        column = self.cells[name]
        if pd.api.types.is_numeric_dtype(column):
            return as_numbers(column).values
        codes, texts = distinct_texts(column)
        if _is_text(codes, texts):
            if len(texts) <= _FEW_VALUES and (message := spelling_warning(texts, name)):
                self.warn(Code.SIMILAR_SPELLINGS, f"{self.table.source}: {message}")
            return self._categorical(codes, texts)
        values, unreadable, ambiguous = as_numbers(column, self.table.decimal_marks)
        if not unreadable.any():
            self.refuse(name, ambiguous, _AMBIGUOUS)
            return values
        if np.isfinite(values).sum() >= _MOSTLY_NUMBERS / (1 - _MOSTLY_NUMBERS) * unreadable.sum():
            row = int(np.argmax(unreadable))
            self.warn(
                Code.MIXED_COLUMN,
                f"{self.table.place(row)}: {name} is {self.cell(name, row)} in a column that is mostly numbers, so "
                "the whole column is read as text. Correct or empty such cells if it should be numeric.",
            )
        return self._categorical(codes, texts)

    def _categorical(self, codes: Ints, texts: pd.Index) -> pd.Series:
        """Return `texts[codes]` with sorted categories, and with "" as a missing value."""
        ranks, categories = pd.factorize(texts.where(texts != ""), sort=True)
        return pd.Series(pd.Categorical.from_codes(ranks.take(codes), categories, validate=False), self.cells.index)


def _is_text(codes: Ints, texts: pd.Index) -> bool:
    """Return whether a column holds codes such as 007, ids too long for a float, or mostly words."""
    if texts.str.fullmatch(r"0\d+|\d{16,}").any():
        return True
    sample = Counter(cell for cell in texts.take(codes[:_TEXT_SAMPLE]).tolist() if cell)
    words = [n for cell, n in sample.items() if parse_number(cell, ".") is None and parse_number(cell, ",") is None]
    return sum(words) > sample.total() / 2
