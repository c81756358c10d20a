"""What every analysis returns."""

import html
import textwrap
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import pandas as pd

from ope.diagnostics import Code, Diagnostic, Severity, trust_columns
from ope.display.plots import estimates
from ope.display.tables import as_html, as_plain
from ope.errors import listed, printable, warn
from ope.tuning import TUNING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A table, with the sentences that say how to read it."""

    table: pd.DataFrame
    notes: tuple[str, ...]

    _headline: ClassVar[tuple[str, ...]] = ()
    _details: ClassVar[tuple[str, ...]] = ()
    _decimals: ClassVar[int] = 4
    _split_by: ClassVar[str | None] = None  # a column that is printed only if it varies
    _plotted: ClassVar[tuple[str, str, str]]  # the column that names a row, the one that is drawn, and its title

    def to_frame(self) -> pd.DataFrame:
        """Every row and column, as `--json` gives them."""
        return self.table.copy()

    def _summaries(self) -> list[pd.DataFrame]:
        """The columns worth printing, as one table or two; `to_frame` has them all."""
        label = [self._split_by] if self._split_by and self.table[self._split_by].nunique() > 1 else []
        main, more = (
            [name for name in names if self._says_something(name)] for names in (self._headline, self._details)
        )
        tables = [self.table[label + main] if main else self.table]
        return [*tables, self.table[label + main[:1] + more]] if more else tables

    def _says_something(self, column: str) -> bool:
        if column not in self.table:
            return False
        values = self.table[column]
        return bool(values.any() if values.dtype == bool else values.notna().any())

    def _tables_as_text(self) -> str:
        return "\n\n".join(as_plain(table, self._decimals) for table in self._summaries())

    def __repr__(self) -> str:
        return "\n".join([self._tables_as_text(), "", *(textwrap.fill(printable(note), 110) for note in self.notes)])

    def _repr_html_(self) -> str:
        tables = "".join(as_html(table, self._decimals) for table in self._summaries())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}{notes}</div>'  # a user's $ is no formula

    def plot(self) -> "Figure":
        """The main figure of each row, with any 95% interval, as a matplotlib figure."""
        label, figure, title = self._plotted
        rows = pd.DataFrame({"name": self.table[label], "value": self.table[figure], **self._interval(figure)})
        if self._split_by and (parts := self.table[self._split_by]).nunique() > 1:
            rows["panel"] = [f"arm {part}" if isinstance(part, int) else part for part in parts]
        return estimates(rows, title, same_units=self._split_by != "outcome")

    def _interval(self, figure: str) -> dict[str, pd.Series]:
        table, own = self.table, {"net_gain": "net_", "utility": "band_"}.get(figure, "")
        if f"{own}low" in table:
            return {"low": table[f"{own}low"], "high": table[f"{own}high"]}
        error = table.get(f"{figure}_se", table.get("se"))
        return {} if error is None else {"low": table[figure] - 1.96 * error, "high": table[figure] + 1.96 * error}


def with_diagnostics(table: pd.DataFrame, label: str, silent: Collection[Code] = ()) -> pd.DataFrame:
    """Add the `trusted`, `diagnostics`, `note` and `tuning` columns, and warn once of each diagnostic.

    Args:
        table: Its `diagnostics` column holds a list of `Diagnostic` for each row.
        label: The column that names the rows in a warning.
        silent: Codes to give no warning for. An unverified assumption never gives one, as it is no sign of a fault.
    """
    rows_with: dict[Diagnostic, dict[object, None]] = defaultdict(dict)
    for name, diagnostics in zip(table[label], table["diagnostics"], strict=True):
        for diagnostic in diagnostics:
            rows_with[diagnostic][name] = None
    for diagnostic, names in rows_with.items():
        if diagnostic.code not in silent and diagnostic.severity is not Severity.UNVERIFIED:
            warn(diagnostic.code, f"For {listed(names)}: {diagnostic.message}.")
    trust = pd.DataFrame(map(trust_columns, table["diagnostics"]), table.index)
    return table.drop(columns="diagnostics").join(trust).assign(tuning=TUNING.digest)
