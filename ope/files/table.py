"""A table of raw cells that can name the file and row of any fault."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools
from ope.errors import LogError, shown
from ope.files.limits import MAX_COLUMNS

MAX_TITLE_LINES = 50


def header_score(cells: list[str], is_expected: Callable[[str], bool]) -> tuple[int, int]:
    """Return a key that is greatest for the header row: the count of expected names, then of non-empty cells.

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
        cells: Indexed by the row's number in the file, so that it can be named after other rows are dropped or sorted.
        locate: Describes the row with a given index for a message, such as "data row 4 (line 7)".
    """

    source: str
    cells: pd.DataFrame
    locate: Callable[[int], str] = lambda row: f"data row {row + 1}"

    def place(self, position: int) -> str:
        """Return the file, row and episode of the row at this position in `cells`, to begin a message."""
        where = f"{self.source}, {self.locate(int(self.cells.index[position]))}"
        episode = self.cells["episode"].iloc[position] if "episode" in self.cells else None
        known = pd.api.types.is_scalar(episode) and not pd.isna(episode) and str(episode).strip()
        return f"{where}, episode {shown(episode)}" if known else where

    def refuse(self, bad: Bools, explain: str | Callable[[int], str]) -> None:
        """Raise LogError for the first row in the file that is marked in `bad`, shape [rows], if there is one.

        `explain` is the cause and the fix, or a function that returns them given the row's position in `cells`.
        """
        positions = np.flatnonzero(bad)
        if positions.size:
            first = int(positions[np.argmin(self.cells.index[positions])])
            message = explain if isinstance(explain, str) else explain(first)
            count = f" ({positions.size:,} of {len(bad):,} rows are affected.)" if positions.size > 1 else ""
            raise LogError(f"{self.place(first)}: {message}{count}")
