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
    decimals: ClassVar[int] = 4
    split_by: ClassVar[str | None] = None  # a column that is printed only if it varies

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def summary(self) -> pd.DataFrame:
        """The columns worth printing; `to_frame` has them all."""
        shown = [name for name in self.headline if name in self.table and self.table[name].notna().any()]
        if self.split_by and self.table[self.split_by].nunique() > 1:
            shown.insert(0, self.split_by)
        return self.table[shown or list(self.table.columns)]

    def __repr__(self) -> str:
        return "\n".join(
            [self.summary().to_string(index=False, float_format=f"{{:.{self.decimals}f}}".format), "", *self.notes]
        )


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
