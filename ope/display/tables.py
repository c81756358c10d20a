"""Tables and users' text, for a terminal and for a notebook."""

import html
import io
import math
from typing import TYPE_CHECKING

from ope.errors import printable

if TYPE_CHECKING:
    import pandas as pd

_DECIMALS = {"reviews": 2, "cost_review": 2, "support": 2, "rate": 2, "fidelity": 3, "max_weight": 1}
_DECIMALS |= dict.fromkeys(("ess", "rank_best", "rank_worst"), 0)
_DECIMALS |= dict.fromkeys(("episodes", "episodes_to_select", "episodes_before", "rare_episodes"), 0)


def as_plain(table: "pd.DataFrame", decimals: int = 4) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for k, name in enumerate(table.columns):
        shown.add_column(Text(printable(name)), justify="right" if k else "left", max_width=60, overflow="fold")
    for row in _rows(table, decimals):
        shown.add_row(*map(Text, row))
    # Wider than the terminal, rather than cut a number short.
    Console(file=(text := io.StringIO()), width=1000, color_system=None, force_jupyter=False).print(shown)
    return text.getvalue().rstrip("\n")


def as_html(table: "pd.DataFrame", decimals: int) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in _rows(table, decimals))
    return f"<table><thead>{line('th', tuple(map(printable, table.columns)))}</thead><tbody>{body}</tbody></table>"


def _rows(table: "pd.DataFrame", decimals: int) -> list[tuple[str, ...]]:
    return list(zip(*(_cells(column, decimals) for _, column in table.items()), strict=True))


def _cells(column: "pd.Series", decimals: int) -> list[str]:
    largest = column.abs().max() if column.dtype == float else 1.0
    if column.name in _DECIMALS:
        digits = _DECIMALS[column.name] * (largest < 100)
        return ["-" if math.isnan(value) else f"{value:z,.{digits}f}" for value in column]
    return [cell(value, largest, decimals) for value in column.tolist()]


def cell(value: object, largest: float = 1.0, decimals: int = 4) -> str:
    """A column's numbers share their decimals, set by its largest."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, float):
        return format(value, ",.1f" if largest >= 1000 else "z.4g" if 0 < largest < 0.001 else f"z.{decimals}f")
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if type(value) is int else printable(value)
