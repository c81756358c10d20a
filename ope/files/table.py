"""A table as it was found, able to say where a fault is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools
from ope.errors import LogError, shown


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
