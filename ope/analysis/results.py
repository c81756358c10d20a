"""What every analysis returns."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from ope.errors import listed, warn


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A table, with the sentences that say how to read it."""

    table: pd.DataFrame
    notes: tuple[str, ...]

    headline: ClassVar[tuple[str, ...]] = ()
    details: ClassVar[tuple[str, ...]] = ()
    decimals: ClassVar[int] = 4
    split_by: ClassVar[str | None] = None  # a column that is printed only if it varies

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def _summaries(self) -> list[pd.DataFrame]:
        """The columns worth printing, as one table or two; `to_frame` has them all."""
        label = [self.split_by] if self.split_by and self.table[self.split_by].nunique() > 1 else []
        main, more = ([name for name in names if self._says_something(name)] for names in (self.headline, self.details))
        tables = [self.table[label + main] if main else self.table]
        return [*tables, self.table[label + main[:1] + more]] if more else tables

    def _says_something(self, column: str) -> bool:
        if column not in self.table:
            return False
        values = self.table[column]
        return bool(values.any() if values.dtype == bool else values.notna().any())

    def __repr__(self) -> str:
        number = f"{{:.{self.decimals}f}}".format
        tables = [table.to_string(index=False, float_format=number) for table in self._summaries()]
        return "\n\n".join([*tables, "\n".join(self.notes)])


def with_notes(table: pd.DataFrame, label: str, unspoken: Collection[str] = ()) -> pd.DataFrame:
    """Join each row's list of `doubts` into its `note`, and warn once of each doubt, naming its rows."""
    doubted: dict[str, dict[object, None]] = defaultdict(dict)
    for name, doubts in zip(table[label], table["doubts"], strict=True):
        for doubt in doubts:
            doubted[doubt][name] = None
    for doubt, names in doubted.items():
        if doubt not in unspoken:
            warn(f"For {listed(names)}: {doubt}.")
    return table.drop(columns="doubts").assign(note=["; ".join(doubts) for doubts in table["doubts"]])
