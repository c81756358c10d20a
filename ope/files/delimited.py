"""CSV and TSV, with any common delimiter and with titles above the header."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import csv as arrow_csv

from ope.errors import LogError
from ope.files.limits import MAX_COLUMNS, MAX_LINE
from ope.files.table import MAX_TITLE_LINES, Table, check_width, header_score

_DELIMITERS = ",;\t|"


def read_delimited(source: str, text: str, is_expected: Callable[[str], bool]) -> Table:
    """Every cell comes back as text, so that ids such as 007 or NA survive."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    _check_lines(source, text)
    *top, _ = lines = (text + "\n").split("\n", MAX_TITLE_LINES)
    header_line, delimiter, header = _find_header(top, is_expected)
    check_width(source, len(header))
    header = [""] * _has_row_names(top[header_line + 1 :], delimiter, len(header)) + header
    body = "\n".join(lines[header_line + 1 :])

    def records() -> Iterator[tuple[int, list[str]]]:
        """The slow reading, with line numbers; only faults and multi-line cells need it."""
        reader, line = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True), header_line + 2
        try:
            for cells in reader:
                if len(cells) == len(header) or not _is_filler(delimiter.join(cells), delimiter):
                    yield line, cells
                line = header_line + 2 + reader.line_num
        except csv.Error as cause:
            raise LogError(
                f'{source}, line {line}: a quoted cell is not closed properly ({cause}). Close it, and write "" '
                "for a quotation mark inside it."
            ) from None

    def locate(row: int) -> str:
        try:
            return f"data row {row + 1} (line {next(itertools.islice(records(), row, None))[0]})"
        except (LogError, StopIteration):
            return f"data row {row + 1}"

    def refuse_broken_rows() -> None:
        for row, (line, cells) in enumerate(records()):
            if len(cells) != len(header):
                raise LogError(
                    f"{source}, data row {row + 1} (line {line}): the header has {len(header)} cells, but this row "
                    f"has {len(cells)}. Complete or remove the row, and quote any cell that holds {delimiter!r}."
                )

    try:
        cells = _parse(body, delimiter, len(header))
    except pa.ArrowInvalid as cause:
        refuse_broken_rows()
        raise LogError(f"{source}: cannot be read as a table ({cause}). Save it again as CSV.") from None
    if '"' in body and any(cells[name].str.contains("\n", regex=False).any() for name in cells):
        refuse_broken_rows()  # a stray quotation mark can swallow whole rows without a parse error
    cells.columns = header
    repeats_header = cells.iloc[:, 0].str.lstrip("\ufeff") == header[0]
    if repeats_header.any():  # files joined end to end
        cells = cells[~(repeats_header & (cells.iloc[:, 1:] == header[1:]).all(axis=1))]
    return Table(source, cells, locate)


def _check_lines(source: str, text: str) -> None:
    start = 0
    while len(text) - start > MAX_LINE:
        if (end := text.rfind("\n", start, start + MAX_LINE + 1)) < 0:
            line = text.count("\n", 0, start) + 1
            raise LogError(
                f"{source}, line {line}: is over the limit of {MAX_LINE:,} characters. Check it is the right file."
            )
        start = end + 1


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) or [""]


def _find_header(lines: list[str], is_expected: Callable[[str], bool]) -> tuple[int, str, list[str]]:
    options = (
        (number, delimiter, _split(line[: 200 * MAX_COLUMNS], delimiter))
        for (number, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS)
    )
    return max(options, key=lambda option: header_score(option[2], is_expected))


def _has_row_names(lines: list[str], delimiter: str, width: int) -> bool:
    """R's write.table starts each row with its quoted number, and gives that column no header."""
    numbered = re.compile(rf'"\d+"{re.escape(delimiter)}')
    rows = [line for line in lines if line.strip()]
    return bool(rows) and all(
        numbered.match(line) and (cells := _split(line, delimiter))[-1] and len(cells) == width + 1 for line in rows
    )


def _is_filler(line: str, delimiter: str) -> bool:
    return not line.replace(delimiter, "").strip()


def _parse(body: str, delimiter: str, width: int) -> Any:
    names = [str(k) for k in range(width)]
    table = arrow_csv.read_csv(
        pa.BufferReader(body.encode() + b"\n"),
        arrow_csv.ReadOptions(column_names=names, block_size=4 * MAX_LINE, use_threads=False),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "skip" if _is_filler(row.text, delimiter) else "error",
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return table.to_pandas()
