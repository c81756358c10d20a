"""Cells to text or numbers, in the spellings that people use."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ope.arrays import Bools, Floats, Ints
from ope.errors import listed

MISSING = frozenset(["", "na", "n/a", "#n/a", "n.a.", "nan", "null", "none", "nil", "<na>", "\\n", "-", "--", ".", "?"])
MISSING |= {"\u2013", "\u2014"}
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SHORT_TRUTH = {"t": 1.0, "y": 1.0, "f": 0.0, "n": 0.0}

_SPACED = r"[ '\u2019]"
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}((\{group}|{_SPACED})\d{{3}})+|(?=\{mark}\d))(\{mark}\d*)?(e[+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}
_PLAIN = r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,2})?"
_SAMPLE = 2000


@dataclass(frozen=True)
class Numbers:
    values: Floats  # NaN where missing or unreadable
    unreadable: Bools
    ambiguous: Bools  # such as 1,234 with nothing to say what the comma is


def as_text(column: pd.Series) -> pd.Series:
    """Trimmed text, with "" for an empty cell and 7 rather than 7.0."""
    if column.dtype == "str":
        return column.fillna("").str.strip()
    if column.dtype == object:
        return pd.Series([cell_text(value) for value in column], index=column.index, dtype="str")
    codes, texts = distinct_texts(column)
    return pd.Series(texts.array.take(codes), index=column.index)


def distinct_texts(column: pd.Series) -> tuple[Ints, pd.Index]:
    """`as_text` as codes into its distinct values, so that each is worked on once."""
    codes, distinct = pd.factorize(as_text(column) if column.dtype == object else column)
    if isinstance(distinct.dtype, pd.CategoricalDtype):
        distinct = distinct.astype(distinct.dtype.categories.dtype)
    if distinct.dtype == "str":
        texts = distinct.str.strip()
    elif distinct.dtype.kind in "iu":
        texts = whole_numbers_as_text(distinct)
    else:
        texts = pd.Index(list(map(cell_text, distinct)), dtype="str")
    merged, texts = pd.factorize(texts.append(pd.Index([""])) if (codes < 0).any() else texts)
    return merged.take(codes), texts


def whole_numbers_as_text(numbers: pd.Index | Ints) -> pd.Index:
    return pd.Index(pd.array(pa.array(numbers).cast(pa.large_string()), dtype="str"))


def cell_text(value: Any) -> str:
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
    """NaN for a missing value and None for text. `letters` also admits T, F, Y and N."""
    cell = unicodedata.normalize("NFKC", cell).strip().casefold().replace("\u2212", "-")
    if cell in MISSING:
        return math.nan
    if cell in _TRUTH or (letters and cell in _SHORT_TRUTH):
        return (_TRUTH | _SHORT_TRUTH)[cell]
    digits = cell.removesuffix("%").rstrip()
    if not _NUMBER[mark].fullmatch(digits):
        return {"inf": math.inf, "-inf": -math.inf, "infinity": math.inf, "-infinity": -math.inf}.get(cell)
    plain = re.sub(rf"[^\d+\-e\{mark}]", "", digits).replace(mark, ".")
    if digits == cell:
        return float(plain)
    return float(plain) / 100 if "e" in plain else float(plain + "e-2")  # exact, unlike dividing


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell needs in order to be a number at all."""
    readable = ({mark for mark in _NUMBER if parse_number(cell, mark) is not None} for cell in cells)
    return {mark for marks in readable if len(marks) == 1 for mark in marks}


def table_decimal_marks(cells: pd.DataFrame) -> set[str]:
    """What the top of the table says about its decimal mark, from columns that hold only numbers."""
    marks: set[str] = set()
    for _, column in cells.head(_SAMPLE).items():
        if not pd.api.types.is_numeric_dtype(column):
            distinct = as_text(column).unique()
            if any(all(parse_number(cell, mark) is not None for cell in distinct) for mark in _NUMBER):
                marks |= decimal_marks(distinct)
    return marks


def as_numbers(column: pd.Series, table_marks: Iterable[str] = ".", letters: bool = False) -> Numbers:
    """The column's own cells settle its decimal mark; failing that, the rest of the table does."""
    nowhere = np.zeros(len(column), dtype=bool)
    if pd.api.types.is_numeric_dtype(column):
        if column.dtype == np.float32:  # through text, so that 0.1 stays 0.1 in rules
            return Numbers(column.to_numpy().astype(str).astype(float), nowhere, nowhere)
        return Numbers(column.to_numpy(dtype=float, na_value=np.nan, copy=True), nowhere, nowhere)
    codes, distinct = distinct_texts(column)
    table_marks = set(table_marks)
    if "," not in table_marks and (distinct.str.fullmatch(_PLAIN) | (distinct == "")).all():
        plain = distinct.where(distinct != "", "nan").astype("float64[pyarrow]")
        return Numbers(plain.to_numpy(dtype=float, na_value=np.nan)[codes], nowhere, nowhere)
    own_marks = decimal_marks(distinct[distinct.str.contains("[.,]")])
    marks = own_marks or table_marks
    parsed = [parse_number(cell, "," if marks == {","} else ".", letters) for cell in distinct]
    unreadable = np.array([value is None for value in parsed], dtype=bool)
    either_way = np.asarray(distinct.str.contains(r"\d[.,]\d" if marks else r"\d,\d"), dtype=bool)
    ambiguous = either_way & ~unreadable & (len(marks) != 1 and not own_marks)
    return Numbers(np.array(parsed, dtype=float)[codes], unreadable[codes], ambiguous[codes])


def spelling_concern(texts: Iterable[str], name: str) -> str | None:
    """Of distinct values that differ only in case, accents' encoding, odd spaces or a final stop."""
    plain = {text: unicodedata.normalize("NFKC", text).casefold().strip(" .") for text in texts}
    counts = Counter(plain.values())
    alike = [text for text, form in plain.items() if counts[form] > 1]
    return f"{listed(alike)} are taken for different values of {name}. If not, spell them alike." if alike else None


def as_categories(column: pd.Series) -> pd.Series:
    """Text with sorted categories; an empty cell is missing."""
    return categories_from(*distinct_texts(column), column.index)


def categories_from(codes: Ints, texts: pd.Index, index: pd.Index) -> pd.Series:
    places, categories = pd.factorize(texts.where(texts != ""), sort=True)
    return pd.Series(pd.Categorical.from_codes(places.take(codes), categories, validate=False), index)
