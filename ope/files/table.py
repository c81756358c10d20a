"""A table of raw cells that can name the file and row of any fault."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ope.arrays import Bools
from ope.errors import LogError, shown
from ope.files.cells import cell_text, table_decimal_marks
from ope.files.limits import MAX_COLUMNS

MAX_TITLE_LINES = 50


def header_score(cells: list[str], is_expected: Callable[[str], bool]) -> tuple[int, int]:
    """Return how much a row looks like the header: its number of expected names, then its number of non-empty cells.

    A single expected name counts as none, because a title may hold one by accident.
    """
    filled = [cell for cell in cells[: MAX_COLUMNS + 1] if cell.strip()]
    expected = sum(is_expected(cell) for cell in filled if len(cell) < 200)
    return expected if expected > 1 else 0, len(filled)


def check_width(source: str, columns: int) -> None:
    """Raise LogError if a table has too many columns."""
    if columns > MAX_COLUMNS:
        raise LogError(f"{source}: has more than the limit of {MAX_COLUMNS:,} columns. Keep those that are needed.")


@dataclass(frozen=True)
class Table:
    """Cells as they were read, before they are given types.

    Attributes:
        source: The name of the file, for messages.
        cells: The cells. The index is each row's number in the file, which stays right when rows are dropped or sorted.
        locate: A function that turns an index of `cells` into words for a message, such as "data row 4 (line 7)".
        spellings: The name that a column has in the file, where a message would be unclear without it.
    """

    source: str
    cells: pd.DataFrame
    locate: Callable[[int], str] = lambda row: f"data row {row + 1}"
    spellings: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks, "." or ",", that the table's numbers are known to use."""
        return table_decimal_marks(self.cells)

    def place(self, position: int) -> str:
        """Return the file, row and episode of the row at this position in `cells`, to begin a message."""
        where = f"{self.source}, {self.locate(int(self.cells.index[position]))}"
        episode = cell_text(self.cells["episode"].iloc[position]) if "episode" in self.cells else ""
        return f"{where}, episode {shown(episode)}" if episode else where

    def refuse(self, bad: Bools, explain: str | Callable[[int], str]) -> None:
        """Raise LogError if the mask `bad`, shape [rows], is true anywhere. The message names the first such row.

        `explain` gives the cause and the fix. It is either text, or a function of the row's position in `cells`.
        """
        positions = np.flatnonzero(bad)
        if positions.size:
            first = int(positions[np.argmin(self.cells.index[positions])])
            message = explain if isinstance(explain, str) else explain(first)
            count = f" ({positions.size:,} of {len(bad):,} rows are affected.)" if positions.size > 1 else ""
            raise LogError(f"{self.place(first)}: {message}{count}")
