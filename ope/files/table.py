"""A table as it was found, able to say where a fault is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools
from ope.errors import LogError, shown
from ope.files.limits import MAX_COLUMNS

MAX_TITLE_LINES = 50


def header_score(cells: list[str], is_expected: Callable[[str], bool]) -> tuple[int, int]:
    """The header is the earliest row with the most expected names, or else with the most cells."""
    filled = [cell for cell in cells[: MAX_COLUMNS + 1] if cell.strip()]
    expected = sum(is_expected(cell) for cell in filled if len(cell) < 200)
    return expected if expected > 1 else 0, len(filled)


def check_width(source: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise LogError(f"{source}: has more than the limit of {MAX_COLUMNS:,} columns. Keep those that are needed.")


@dataclass(frozen=True)
class Table:
    """`cells` is indexed by data row, from 0, so rows can be dropped or sorted and still be named."""

    source: str
    cells: pd.DataFrame
    locate: Callable[[int], str] = lambda row: f"data row {row + 1}"

    def place(self, position: int) -> str:
        where = f"{self.source}, {self.locate(int(self.cells.index[position]))}"
        episode = self.cells["episode"].iloc[position] if "episode" in self.cells else None
        known = pd.api.types.is_scalar(episode) and not pd.isna(episode) and str(episode).strip()
        return f"{where}, episode {shown(episode)}" if known else where

    def refuse(self, bad: Bools, explain: str | Callable[[int], str]) -> None:
        """Raise for the first bad row in the file. `explain` gets its position and gives cause and fix."""
        positions = np.flatnonzero(bad)
        if not positions.size:
            return
        first = int(positions[np.argmin(self.cells.index[positions])])
        message = explain if isinstance(explain, str) else explain(first)
        count = f" ({positions.size:,} of {len(bad):,} rows are affected.)" if positions.size > 1 else ""
        raise LogError(f"{self.place(first)}: {message}{count}")
