"""Cells to moments, in the spellings that people use."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Floats
from ope.files.cells import as_numbers, distinct_texts

_YEAR_LAST = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4})(.*)$"
_LATEST_SECONDS = 1e11  # the year 5138; a larger number counts something finer


@dataclass(frozen=True)
class Times:
    values: Floats  # seconds since 1970, or a column's own numbers; NaN where there is none to read
    fix: str = "Write a number, or a time such as 2026-01-31 09:30."


def as_times(column: pd.Series) -> Times:
    """Text is UTC unless it says otherwise. The column itself must show whether days or months come first."""
    if column.dtype.kind != "M" and not (numbers := as_numbers(column)).unreadable.any():
        return Times(in_seconds(numbers.values))
    codes, texts = distinct_texts(column)
    parts = texts.to_series().str.extract(_YEAR_LAST).dropna()
    first, second = parts[0].astype(int), parts[1].astype(int)
    days_first, months_first = (first > 12).any(), (second > 12).any()
    fix = Times.fix
    if days_first == months_first and (first != second).any():
        texts = texts.where(~texts.str.match(_YEAR_LAST))
        fix = "It is ambiguous whether days or months come first. Write the year first, as in 2026-01-31 09:30."
    texts = texts.str.replace(_YEAR_LAST, r"\3-\2-\1\4" if days_first else r"\3-\1-\2\4", regex=True)
    texts = texts.where(texts.str.contains(r"^\d{4}[-/.]\d|^\d{8}T|[A-Za-z]{3}.*\d{4}", na=False))  # no year is guessed
    moments = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    if (odd := moments.isna() & texts.notna()).any():
        moments = moments.as_unit("us").where(
            ~odd, pd.to_datetime(texts.where(odd), format="mixed", utc=True, errors="coerce").as_unit("us")
        )
    return Times((moments - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy().take(codes), fix)


def in_seconds(numbers: Floats) -> Floats:
    """From seconds, milliseconds or anything finer."""
    while np.abs(numbers[np.isfinite(numbers)]).max(initial=0) > _LATEST_SECONDS:
        numbers = numbers / 1000
    return numbers
