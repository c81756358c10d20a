"""Keep text that a spreadsheet would run as a formula out of CSV files."""

from pathlib import Path

import pandas as pd

from ope.errors import LogError, shown

_FORMULA_START = r"[=+\-@\t\r]"
_NEEDS_ESCAPE = f"({_FORMULA_START}|')"


def escaped(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with an apostrophe before any text that starts like a formula, or with an apostrophe."""
    texts = frame.select_dtypes(["str", "object"])
    return frame.assign(**{name: texts[name].str.replace(f"^{_NEEDS_ESCAPE}", r"'\1", regex=True) for name in texts})


def unescaped(column: pd.Series) -> pd.Series:
    """Return the column without the apostrophes that `escaped` added."""
    return column.str.replace(f"^'{_NEEDS_ESCAPE}", r"\1", regex=True)


def refuse_formulas(rows: pd.DataFrame, path: Path) -> None:
    """Raise LogError if a log holds text that starts like a formula.

    A log is not escaped, because its readers could not tell an added apostrophe from one of the user's own.
    """
    for text in [rows.columns, *(rows[name].cat.categories for name in rows.select_dtypes("category"))]:
        text = text.astype("str")
        risky = text[text.str.match(_FORMULA_START) & ~text.str.fullmatch(r"[+-]?[\d.]*")]
        if len(risky):
            raise LogError(
                f"{path}: a spreadsheet would run the text {shown(risky[0])} as a formula. "
                "Write .parquet, .jsonl or a trial folder instead."
            )
