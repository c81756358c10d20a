"""Read any supported file or DataFrame into a Table."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ope.errors import LogError, shown
from ope.files.delimited import read_delimited
from ope.files.json_text import LimitedDecoder
from ope.files.limits import MAX_CELLS
from ope.files.parquet import is_parquet, read_parquet
from ope.files.table import Table, check_width
from ope.files.text import open_bytes, read_text
from ope.files.workbook import read_workbook

# The headers that spreadsheets, pandas and R give to an index column. The first alternative is an empty header.
_INDEX_HEADER = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")


def read_table(path: Path, is_expected: Callable[[str], bool], encoding: str | None = None) -> Table:
    """Return the table in a CSV, TSV, JSON, Parquet or .xlsx file. The format is recognised from the content.

    `is_expected` returns whether the caller knows a column name. It is used to tell the header from a title above it.
    `encoding` names the encoding of a text file. Without it, text is read as Unicode or Windows-1252.
    """
    with open_bytes(path, LogError) as file:
        start = file.read(4)
    if is_parquet(path):
        return from_frame(str(path), read_parquet(path))
    if start == b"PK\x03\x04":
        return _tidy(read_workbook(path, is_expected))
    if start == b"\xd0\xcf\x11\xe0":
        raise LogError(f"{path}: is an old or a locked workbook. Save the sheet as .xlsx with no password, or as CSV.")
    text = read_text(path, LogError, encoding=encoding)
    if not text.strip():
        raise LogError(f"{path}: is empty. A table needs a header, and rows below it.")
    if re.match(r"\s*(\[\s*)?\{", text) or {".jsonl", ".ndjson"} & set(path.suffixes):
        return _tidy(_read_json(str(path), text))
    return _tidy(read_delimited(str(path), text, is_expected))


def from_frame(source: str, frame: pd.DataFrame) -> Table:
    """Return a DataFrame as a Table, in which the named levels of its index are columns."""
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    cells = frame.reset_index(named_levels) if named_levels else frame
    return _tidy(Table(source, cells.reset_index(drop=True)))


def _read_json(source: str, text: str) -> Table:
    """Return the table in text that holds one JSON object on each line, or one array of objects."""
    is_array = text.lstrip().startswith("[")
    pieces = [(1, text)] if is_array else [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    records: list[object] = []
    names: set[str] = set()
    for line, piece in pieces:
        try:
            value = json.loads(piece.lstrip("\ufeff"), cls=LimitedDecoder)
        except json.JSONDecodeError as cause:
            raise LogError(
                f"{source}, line {line + cause.lineno - 1}: is not valid JSON ({cause.msg}). "
                "Write one complete JSON object on each line."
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


def _tidy(table: Table) -> Table:
    """Return the table with trimmed column names, and without blank rows and index columns."""
    check_width(table.source, table.cells.shape[1])
    kept: dict[str, int] = {}  # the position of each column that stays
    has_values = np.zeros(len(table.cells), dtype=bool)
    for position, (header, column) in enumerate(table.cells.items()):
        name = str(header).strip()
        filled = (column.fillna("").str.strip() != "" if column.dtype == "str" else column.notna()).to_numpy()
        if not name and kept and filled.any():
            raise LogError(f"{table.source}: column {position + 1} has values but no name. Name it or remove it.")
        if name in kept:
            raise LogError(f"{table.source}: several columns are named {shown(name)}. Rename or remove all but one.")
        if not _INDEX_HEADER.fullmatch(name):
            kept[name] = position
            has_values |= filled
    if not has_values.any():
        raise LogError(f"{table.source}: has no data rows. A table needs a header, and rows below it.")
    return replace(table, cells=table.cells.iloc[has_values, list(kept.values())].set_axis(list(kept), axis=1))
