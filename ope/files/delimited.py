"""Read CSV and TSV files, with any common delimiter and with title lines above the header."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from ope.errors import LogError
from ope.files.limits import MAX_COLUMNS, MAX_LINE
from ope.files.table import MAX_TITLE_LINES, Table, check_width, header_score


def read_delimited(source: str, text: str, is_expected: Callable[[str], bool]) -> Table:
    """Return the table in `text`. Every cell stays text, so that ids such as 007 or NA survive."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    _check_line_lengths(source, text)
    lines = (text + "\n").split("\n", MAX_TITLE_LINES)  # the last item is the rest of the file
    candidates = (
        (number, delimiter, _split(line[: 200 * MAX_COLUMNS], delimiter))
        for (number, line), delimiter in itertools.product(enumerate(lines[:-1], start=1), ",;\t|")
    )
    header_line, delimiter, header = max(candidates, key=lambda candidate: header_score(candidate[2], is_expected))
    check_width(source, len(header))
    if _has_row_names(lines[header_line:-1], delimiter, len(header)):
        header = ["", *header]
    body = "\n".join(lines[header_line:])

    def row_lines() -> Iterator[int]:
        """Yield the line on which each data row starts, and raise at a broken row.

        Arrow does not report line numbers, so this slower parser runs when a message needs one.
        """
        reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True)
        row, line = 1, header_line + 1
        try:
            for cells in reader:
                if len(cells) == len(header):
                    yield line
                    row += 1
                elif "".join(cells).strip():
                    raise LogError(
                        f"{source}, data row {row} (line {line}): the header has {len(header)} cells, but this row "
                        f"has {len(cells)}. Complete or remove the row, and quote any cell that holds {delimiter!r}."
                    )
                line = header_line + 1 + reader.line_num
        except csv.Error as cause:
            raise LogError(
                f'{source}, line {line}: a quoted cell is not closed properly ({cause}). Close it, and write "" '
                "for a quotation mark inside it."
            ) from None

    def locate(row: int) -> str:
        try:
            return f"data row {row + 1} (line {next(itertools.islice(row_lines(), row, None))})"
        except (LogError, StopIteration):
            return f"data row {row + 1}"

    try:
        cells = _parse(body, delimiter, len(header))
    except pa.ArrowInvalid as cause:
        list(row_lines())  # raises an error that names the row, if it can find one
        raise LogError(f"{source}: cannot be read as a table ({cause}). Save it again as CSV.") from None
    if '"' in body and any(cells[name].str.contains("\n", regex=False).any() for name in cells):
        list(row_lines())  # in Arrow, a stray quotation mark can swallow whole rows without an error
    cells.columns = header
    repeats_header = cells.iloc[:, 0].str.lstrip("\ufeff") == header[0]
    if repeats_header.any():  # several files were joined end to end
        cells = cells[~(repeats_header & (cells.iloc[:, 1:] == header[1:]).all(axis=1))]
    return Table(source, cells, locate)


def _check_line_lengths(source: str, text: str) -> None:
    start = 0
    while len(text) - start > MAX_LINE:
        if (end := text.rfind("\n", start, start + MAX_LINE + 1)) < 0:
            line = text.count("\n", 0, start) + 1
            raise LogError(f"{source}, line {line}: is over the limit of {MAX_LINE:,} characters. Is it a CSV file?")
        start = end + 1


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) or [""]


def _has_row_names(lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether each row starts with a quoted number that has no header, as R's write.table saves them."""
    numbered = re.compile(rf'"\d+"{re.escape(delimiter)}')
    rows = [line for line in lines if line.strip()]
    return bool(rows) and all(
        numbered.match(line) and (cells := _split(line, delimiter))[-1] and len(cells) == width + 1 for line in rows
    )


def _parse(body: str, delimiter: str, width: int) -> pd.DataFrame:
    """Return `width` columns of text. A row of another width is skipped if it is blank, and is an error otherwise."""
    names = [str(k) for k in range(width)]
    return arrow_csv.read_csv(
        pa.BufferReader(body.encode() + b"\n"),
        arrow_csv.ReadOptions(column_names=names, block_size=4 * MAX_LINE, use_threads=False),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.replace(delimiter, "").strip() else "skip",
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ).to_pandas()
