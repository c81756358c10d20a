"""Any supported file or DataFrame to a Table with tidy column names."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ope.errors import LogError, shown
from ope.files.json_text import parse_json
from ope.files.limits import MAX_CELLS
from ope.files.parquet import is_parquet, read_parquet
from ope.files.table import Table, check_width
from ope.files.text import read_text
from ope.files.workbook import read_workbook

_INDEX_HEADER = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")


def read_table(path: Path, is_expected: Callable[[str], bool], encoding: str | None = None) -> Table:
    """The format is told from the content. `is_expected` knows the column names that mark a header."""
    from ope.files.delimited import read_delimited

    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as cause:
        raise LogError(f"{path}: cannot be read ({cause.strerror}). Check the path.") from None
    if is_parquet(path):
        return from_frame(str(path), read_parquet(path))
    if start.startswith(b"PK\x03\x04"):
        return _tidied(read_workbook(path, is_expected))
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise LogError(f"{path}: is an old or a locked workbook. Save the sheet as .xlsx with no password, or as CSV.")
    text = read_text(path, LogError, encoding=encoding)
    if not text.strip():
        raise LogError(f"{path}: is empty. A table needs a header, and rows below it.")
    if re.match(r"\s*(\[\s*)?\{", text) or {".jsonl", ".ndjson"} & set(path.suffixes):
        return _tidied(_read_json(str(path), text))
    return _tidied(read_delimited(str(path), text, is_expected))


def from_frame(source: str, frame: pd.DataFrame) -> Table:
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    cells = frame.reset_index(named_levels) if named_levels else frame
    return _tidied(Table(source, cells.reset_index(drop=True)))


def _read_json(source: str, text: str) -> Table:
    """One object per line, or one array of objects."""
    is_array = text.lstrip().startswith("[")
    pieces = [(1, text)] if is_array else [(n, s) for n, s in enumerate(text.split("\n"), 1) if s.strip()]
    records, names = list[object](), set[str]()
    for line, piece in pieces:
        try:
            value = parse_json(piece.lstrip("\ufeff"))
        except json.JSONDecodeError as cause:
            raise LogError(
                f"{source}, line {line + cause.lineno - 1}: is not valid JSON ({cause.msg}). "
                "Write one whole JSON object on each line."
            ) from None
        batch = value if is_array else [value]
        if not all(isinstance(record, dict) for record in batch):
            raise LogError(f"{source}, line {line}: is not a JSON object. Write one object per decision point.")
        records += batch
        names.update(*batch)
        check_width(source, len(names))
    if len(names) * len(records) > MAX_CELLS:
        raise LogError(f"{source}: has more than the limit of {MAX_CELLS:,} cells. Save it as Parquet.")
    table = Table(source, pd.DataFrame(records, dtype=object))
    return table if is_array else replace(table, locate=lambda row: f"data row {row + 1} (line {pieces[row][0]})")


def _tidied(table: Table) -> Table:
    """Drop blank rows and the unnamed columns that spreadsheets, pandas and R add."""
    names = [str(name).strip() for name in table.cells.columns]
    check_width(table.source, len(names))
    blank = np.zeros((len(names), len(table.cells)), dtype=bool)
    for k in range(len(names)):
        column = table.cells.iloc[:, k]
        blank[k] = column.isna() | (column.str.strip() == "" if column.dtype == "str" else False)
    keep = [k for k, name in enumerate(names) if not _INDEX_HEADER.fullmatch(name)]
    for k, name in enumerate(names):
        if not name and keep and k > keep[0] and not blank[k].all():
            raise LogError(f"{table.source}: column {k + 1} has values but no name. Name it or remove it.")
    for name, count in Counter(names[k] for k in keep).items():
        if count > 1:
            raise LogError(f"{table.source}: {count} columns are named {shown(name)}. Rename or remove all but one.")
    cells = table.cells.iloc[~blank[keep].all(axis=0), keep].set_axis([names[k] for k in keep], axis=1)
    if cells.empty:
        raise LogError(f"{table.source}: has no data rows. A table needs a header, and rows below it.")
    return replace(table, cells=cells)
