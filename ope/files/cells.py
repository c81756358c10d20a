"""Convert table cells to text or numbers, in the spellings that people use."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ope.arrays import Bools, Floats, Ints
from ope.errors import listed

MISSING = frozenset(["", "na", "n/a", "#n/a", "n.a.", "nan", "null", "none", "nil", "<na>", "\\n", "-", "--", ".", "?"])
MISSING |= {"\N{EN DASH}", "\N{EM DASH}"}
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "t": 1.0, "y": 1.0, "f": 0.0, "n": 0.0}

# The pattern of a number, for each decimal mark. The other mark, a space or an apostrophe may group thousands.
_NUMBER = {
    mark: re.compile(
        rf"(?a)[+-]?(\d+|[1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+|(?=\{mark}\d))(\{mark}\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN_NUMBER = r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,2})?"
_SAMPLE_ROWS = 2000


class Numbers(NamedTuple):
    """A column read as numbers. Each array has shape [rows]."""

    values: Floats  # NaN where the cell is missing or unreadable
    unreadable: Bools
    ambiguous: Bools  # such as 1,234, if nothing shows whether the comma is a decimal mark


def as_text(column: pd.Series) -> pd.Series:
    """Return the column as trimmed text, with "" for an empty cell and "7" for 7.0."""
    if column.dtype == "str":
        return column.fillna("").str.strip()
    if column.dtype == object:
        return pd.Series([cell_text(value) for value in column], index=column.index, dtype="str")
    codes, texts = distinct_texts(column)
    return pd.Series(texts.array.take(codes), index=column.index)


def distinct_texts(column: pd.Series) -> tuple[Ints, pd.Index]:
    """Return each row's code, shape [rows], and the distinct texts, such that `texts[codes]` is `as_text(column)`.

    A caller can then process each distinct value once, instead of once for each row.
    """
    codes, distinct = pd.factorize(as_text(column) if column.dtype == object else column)
    if isinstance(distinct.dtype, pd.CategoricalDtype):
        distinct = distinct.astype(distinct.dtype.categories.dtype)
    if distinct.dtype == "str":
        texts = distinct.str.strip()
    elif distinct.dtype.kind in "iu":
        texts = whole_numbers_as_text(distinct)
    else:
        texts = pd.Index(list(map(cell_text, distinct)), dtype="str")
    # A missing cell has the code -1, which picks the appended "". Trimming may also have made two values equal.
    merged, texts = pd.factorize(texts.append(pd.Index([""])) if (codes < 0).any() else texts)
    return merged.take(codes), texts


def whole_numbers_as_text(numbers: pd.Index | Ints) -> pd.Index:
    """Return integers as text. Arrow converts them much faster than `str` does."""
    return pd.Index(pd.array(pa.array(numbers).cast(pa.large_string()), dtype="str"))


def cell_text(value: Any) -> str:
    """Return one value as trimmed text: "" if it is missing, and JSON if it is a list or a dict."""
    if isinstance(value, str):
        return value.strip().encode(errors="replace").decode()  # JSON allows lone surrogates; Arrow does not
    if isinstance(value, (dict, list, tuple, np.ndarray)):
        return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value, default=str)
    if pd.isna(value):
        return ""
    if isinstance(value, (float, np.floating)) and float(value).is_integer():
        return str(int(value))
    return str(value)


def parse_number(cell: str, mark: str = ".", letters: bool = False) -> float | None:
    """Return the number in a cell: NaN if the cell stands for a missing value, and None if it is other text.

    `mark` is the decimal mark. Percentages and true/false/yes/no are numbers, and so are T/F/Y/N if `letters` is set.
    """
    cell = unicodedata.normalize("NFKC", cell).strip().casefold().replace("\N{MINUS SIGN}", "-")
    if cell in MISSING:
        return math.nan
    if cell in _BOOLEANS and (letters or len(cell) > 1):
        return _BOOLEANS[cell]
    digits = cell.removesuffix("%").rstrip()
    if not _NUMBER[mark].fullmatch(digits):
        return float(cell) if cell in ("inf", "-inf", "infinity", "-infinity") else None
    plain = re.sub(rf"[^\d+\-e\{mark}]", "", digits).replace(mark, ".")
    if digits == cell:
        return float(plain)
    return float(plain) / 100 if "e" in plain else float(plain + "e-2")  # exact, unlike dividing by 100


def _decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that these cells must be using. "1,25" must use a comma, but "1,250" may use either."""
    readable = ({mark for mark in _NUMBER if parse_number(cell, mark) is not None} for cell in cells)
    return {mark for marks in readable if len(marks) == 1 for mark in marks}


def table_decimal_marks(cells: pd.DataFrame) -> set[str]:
    """Return the decimal marks that the table's first rows must be using, in the columns that hold only numbers."""
    marks: set[str] = set()
    for _, column in cells.head(_SAMPLE_ROWS).items():
        if not pd.api.types.is_numeric_dtype(column):
            distinct = as_text(column).unique()
            if any(all(parse_number(cell, mark) is not None for cell in distinct) for mark in _NUMBER):
                marks |= _decimal_marks(distinct)
    return marks


def as_numbers(column: pd.Series, table_marks: Iterable[str] = ".", letters: bool = False) -> Numbers:
    """Read a column with `parse_number`. If its own cells do not show the decimal mark, `table_marks` decides."""
    nowhere = np.zeros(len(column), dtype=bool)
    if pd.api.types.is_numeric_dtype(column):
        if column.dtype == np.float32:  # through text, so that 0.1 still equals 0.1 in a rule
            return Numbers(column.to_numpy().astype(str).astype(float), nowhere, nowhere)
        return Numbers(column.to_numpy(dtype=float, na_value=np.nan, copy=True), nowhere, nowhere)
    codes, distinct = distinct_texts(column)
    if "," not in table_marks and distinct.str.fullmatch(f"({_PLAIN_NUMBER})?").all():  # the usual case, done by Arrow
        plain = distinct.where(distinct != "", "nan").astype("float64[pyarrow]")
        return Numbers(plain.to_numpy(dtype=float, na_value=np.nan)[codes], nowhere, nowhere)
    own_marks = _decimal_marks(distinct[distinct.str.contains("[.,]")])
    marks = own_marks or set(table_marks)
    parsed = [parse_number(cell, "," if marks == {","} else ".", letters) for cell in distinct]
    unreadable = np.array([value is None for value in parsed], dtype=bool)
    either_way = np.asarray(distinct.str.contains(r"\d[.,]\d" if marks else r"\d,\d"), dtype=bool)
    ambiguous = either_way & ~unreadable & (len(marks) != 1 and not own_marks)
    return Numbers(np.array(parsed, dtype=float)[codes], unreadable[codes], ambiguous[codes])


def spelling_warning(texts: Iterable[str], name: str) -> str | None:
    """Return a warning if values of column `name` differ only in case, Unicode form, spaces or a final full stop."""
    plain = {text: unicodedata.normalize("NFKC", text).casefold().strip(" .") for text in texts}
    counts = Counter(plain.values())
    if alike := [text for text, form in plain.items() if counts[form] > 1]:
        return f"{listed(alike)} are treated as different values of {name}. If they are the same, spell them alike."
    return None
