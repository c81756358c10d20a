"""Read the table in an .xlsx workbook.

This calls openpyxl directly. `pandas.read_excel` reads an error cell such as #DIV/0! as a missing value, and loads a
whole sheet before its size can be checked.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pandas as pd

from ope.errors import LogError, listed, shown
from ope.files.cells import cell_text
from ope.files.limits import EXPANDS_TOO_FAR, MAX_SHEET_CELLS, MAX_TEXT, most_unpacked
from ope.files.table import MAX_TITLE_LINES, Table, check_width, header_score

# A formula with no stored result, which openpyxl would read as an empty cell.
_NEVER_CALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_workbook(path: Path, is_expected: Callable[[str], bool]) -> Table:
    """Return the table on the one visible sheet that holds it. Every cell is text, as from a CSV file."""
    import openpyxl

    try:
        # openpyxl warns of styles that it cannot keep, which do not matter here.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file, ZipFile(file) as archive:
            if sum(each.file_size for each in archive.infolist()) > min(MAX_TEXT, most_unpacked(path.stat().st_size)):
                raise LogError(f"{path}: is too large: {EXPANDS_TOO_FAR}, or to over 2 GiB. Save the sheet as CSV.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheet, header_row = _find_table(path, book.worksheets, is_expected)
            source = f"{path}, sheet {shown(sheet.title)}"
            if formula := _NEVER_CALCULATED.search(archive.read(sheet._worksheet_path)):
                raise LogError(
                    f"{source}, cell {formula[1].decode()}: is a formula that was never calculated. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
            rows = pd.DataFrame(islice(_rows(source, sheet), header_row, None), dtype="str").fillna("")
    except LogError:
        raise
    except Exception as cause:  # openpyxl lets through whatever its zip and XML parsers raise
        raise LogError(
            f"{path}: is not a complete .xlsx workbook ({type(cause).__name__}). "
            "Save the sheet as CSV, or unpack the file if it is a zip archive."
        ) from None
    return Table(source, rows[1:].set_axis(list(rows.iloc[0]), axis=1), lambda row: f"row {header_row + row + 1}")


def _find_table(path: Path, sheets: list[Any], is_expected: Callable[[str], bool]) -> tuple[Any, int]:
    """Return the visible sheet whose header has the most expected names, and the index of its header row."""
    candidates: dict[int, list[tuple[Any, int]]] = {}  # by their count of expected names
    for sheet in sheets:
        scores = [header_score(row, is_expected) for row in islice(_rows(str(path), sheet), MAX_TITLE_LINES)]
        expected, filled = max(scores, default=(0, 0))
        if sheet.sheet_state == "visible" and filled:
            candidates.setdefault(expected, []).append((sheet, scores.index((expected, filled))))
    if not candidates:
        raise LogError(f"{path}: is empty. A table needs a header, and rows below it.")
    if len(best := candidates[max(candidates)]) > 1:
        titles = listed(sheet.title for sheet, _ in best)
        raise LogError(f"{path}: the sheets {titles} could each be the table. Save the one that you mean by itself.")
    return best[0]


def _rows(source: str, sheet: Any) -> Iterator[list[str]]:
    """Yield each row as text, without its trailing empty cells. Raises LogError at the limits on size."""
    sheet.reset_dimensions()  # programs often record them wrongly
    widest = 0
    for count, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = list(map(cell_text, values))
        while cells and not cells[-1]:
            cells.pop()
        check_width(source, len(cells))
        widest = max(widest, len(values))
        if count * widest > MAX_SHEET_CELLS:
            raise LogError(f"{source}: has more than the limit of {MAX_SHEET_CELLS:,} cells. Save it as CSV.")
        yield cells
