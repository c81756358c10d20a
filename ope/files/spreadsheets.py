"""Text that a spreadsheet would run as a formula, were it in a CSV file."""

from pathlib import Path

import pandas as pd

from ope.errors import LogError, shown

_START = r"[=+\-@\t\r]"


def escaped(frame: pd.DataFrame) -> pd.DataFrame:
    """With a leading apostrophe, which `unescaped` takes off."""
    texts = frame.select_dtypes(["str", "object"])
    return frame.assign(**{name: texts[name].str.replace(f"^({_START}|')", r"'\1", regex=True) for name in texts})


def unescaped(column: pd.Series) -> pd.Series:
    return column.str.replace(f"^'({_START}|')", r"\1", regex=True)


def refuse_formulas(rows: pd.DataFrame, path: Path) -> None:
    """For a log, whose readers could not tell an added apostrophe from one of the user's own."""
    for text in [rows.columns, *(rows[name].cat.categories for name in rows.select_dtypes("category"))]:
        text = text.astype("str")
        risky = text[text.str.match(_START) & ~text.str.fullmatch(r"[+-]?[\d.]*")]
        if len(risky):
            raise LogError(
                f"{path}: a spreadsheet would run the text {shown(risky[0])} as a formula. "
                "Write .parquet, .jsonl or a trial folder instead."
            )
