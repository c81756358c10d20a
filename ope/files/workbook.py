"""An .xlsx workbook's one sheet that holds the table."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from ope.errors import LogError, listed, shown
from ope.files.cells import cell_text
from ope.files.limits import EXPANDS_TOO_FAR, MAX_SHEET_CELLS, MAX_TEXT, most_unpacked
from ope.files.table import MAX_TITLE_LINES, Table, check_width, header_score

_NEVER_CALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_workbook(path: Path, is_expected: Callable[[str], bool]) -> Table:
    """Every cell comes back as text, as from a CSV file."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # of styles that it cannot keep
            _check_archive(path)
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
                sheet, header_row = _sheet_with_the_table(path, book.worksheets, is_expected)
                source = f"{path}, sheet {shown(sheet.title)}"
                _check_formulas(path, source, sheet)
                header, *rows = islice(_rows(source, sheet), header_row, None)
    except LogError:
        raise
    except Exception as cause:  # openpyxl lets through whatever its zip and XML parsers raise
        raise LogError(
            f"{path}: is not a whole .xlsx workbook ({type(cause).__name__}). "
            "Save the sheet as CSV, or unpack the archive."
        ) from None
    width = max(map(len, [header, *rows]))
    cells = pd.DataFrame([row + [""] * (width - len(row)) for row in rows], columns=range(width), dtype="str")
    cells.columns = header + [""] * (width - len(header))
    return Table(source, cells, lambda row: f"row {header_row + row + 2}")


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > min(MAX_TEXT, most_unpacked(path.stat().st_size)):
            raise LogError(f"{path}: is refused, as {EXPANDS_TOO_FAR}, or to over 2 GiB. Save the sheet as CSV.")


def _sheet_with_the_table(path: Path, sheets: list[Any], is_expected: Callable[[str], bool]) -> tuple[Any, int]:
    found = []
    for sheet in sheets:
        scores = [header_score(row, is_expected) for row in islice(_rows(str(path), sheet), MAX_TITLE_LINES)]
        if sheet.sheet_state == "visible" and max(scores, default=(0, 0))[1]:
            found.append((max(scores)[0], sheet, scores.index(max(scores))))
    best = [each for each in found if each[0] == max(score for score, _, _ in found)]
    if len(best) != 1:
        which = (
            f"the sheets {listed(sheet.title for _, sheet, _ in best)} could each be the table" if best else "is empty"
        )
        raise LogError(f"{path}: {which}. Save the sheet that you mean by itself.")
    return best[0][1:]


def _check_formulas(path: Path, source: str, sheet: Any) -> None:
    """A formula with no stored result would read as an empty cell."""
    with zipfile.ZipFile(path) as archive:
        if found := _NEVER_CALCULATED.search(archive.read(sheet._worksheet_path)):
            raise LogError(
                f"{source}, cell {found[1].decode()}: is a formula that was never calculated. "
                "Open the workbook in a spreadsheet program, and save it."
            )


def _rows(source: str, sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # programs often record them wrongly
    count = widest = 0
    for values in sheet.iter_rows(values_only=True):
        cells = list(map(cell_text, values))
        while cells and not cells[-1]:
            cells.pop()
        count, widest = count + 1, max(widest, len(values))
        check_width(source, len(cells))
        if count * widest > MAX_SHEET_CELLS:
            raise LogError(f"{source}: has more than the limit of {MAX_SHEET_CELLS:,} cells. Save it as CSV.")
        yield cells
