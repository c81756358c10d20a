"""Drawing and saving plots, and the interval plot that most results use."""

import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ope.display.style import BLUE, GREY, INK, ORANGE, RED, plot_style
from ope.errors import InputError
from ope.files.writing import check_free, staged

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["BLUE", "GREY", "INK", "ORANGE", "RED"]  # re-exported for the modules that draw their own plots

_WIDTH_INCHES = 6.6
_MAX_ROWS = 60
_MAX_LABEL_LENGTH = 28


@contextmanager
def drawing(height: float, *place: int, **axes: Any) -> Iterator[tuple["Figure", "Axes"]]:
    """Yield a new figure and its first axes, with stepin's style in force.

    `height` is in inches. The other arguments go to `Figure.add_subplot`.
    """
    from ope.display.figure import NotebookFigure

    with plot_style():
        figure = NotebookFigure(figsize=(_WIDTH_INCHES, height), layout="constrained")
        yield figure, figure.add_subplot(*place, **axes)


def as_svg(figure: "Figure") -> str:
    """Return the figure as an <svg> element for an HTML page, without the XML header or any metadata."""
    svg = io.StringIO()
    with plot_style():
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def label(name: object) -> str:
    """Return a user's name for something as a plot label: shortened, and with spaces for unprintable characters."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "\u2026"


def name_at_side(axes: "Axes", name: str, point: tuple[float, float], height: float, bold: bool = False) -> None:
    """Write a point's name to the right of the axes, where names cannot overlap, and join the two with a line.

    `height` is a share of the axes' height.
    """
    from matplotlib.patches import ConnectionPatch

    axes.text(1.05, height, label(name), transform=axes.transAxes, va="center", weight="bold" if bold else None)
    leader = ConnectionPatch(point, (1.04, height), "data", "axes fraction", axesA=axes)
    leader.set(color="#c4c8cf", linewidth=0.7, zorder=1, in_layout=False)
    axes.add_artist(leader)


def interval_rows(axes: "Axes", names: Collection[object], xlabel: str, reference: float | None = 0) -> None:
    """Lay out the axes with one row for each name, from the top down, and a vertical line at `reference`."""
    axes.set_yticks(range(len(names)), [label(name) for name in names])
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel=xlabel)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    if reference is not None:
        axes.axvline(reference, color=INK, linewidth=0.8)


def plot_estimates(rows: pd.DataFrame, title: str, same_units: bool = True) -> "Figure":
    """Return a plot with a point for each estimate, and a line for its interval.

    Args:
        rows: Must have the columns `name`, `value` and `trusted`. With `low` and `high`, intervals are drawn. With
            `panel`, each of its values gets its own axes. Only the first `_MAX_ROWS` rows are drawn.
        title: The label of the x axis.
        same_units: Whether the panels share their x axis.
    """
    if "low" in rows:
        title += ", with 95% intervals"
    if len(rows) > _MAX_ROWS:
        title += f" (the first {_MAX_ROWS} rows)"
    rows = rows.head(_MAX_ROWS)
    panels = list(rows.groupby("panel", sort=False, dropna=False)) if "panel" in rows else [("", rows)]
    with drawing(0.45 + 0.65 * len(panels) + 0.3 * len(rows), len(panels), 1, 1) as (figure, first):
        points = {}
        for k, (heading, panel) in enumerate(panels, start=1):
            axes = first if k == 1 else figure.add_subplot(len(panels), 1, k, sharex=first if same_units else None)
            interval_rows(axes, panel["name"], title if k == len(panels) else "")
            axes.set_title(label(heading), loc="left", size="medium", weight="bold")
            for trusted, part in panel.reset_index().groupby("trusted"):
                name, fill = ("trusted", BLUE) if trusted else ("not trusted", "white")
                if "low" in part:
                    axes.hlines(part.index, part["low"], part["high"], BLUE, "-" if trusted else ":", linewidth=1.8)
                (points[name],) = axes.plot(part["value"], part.index, "o", color=BLUE, markerfacecolor=fill)
        if "not trusted" in points:
            figure.legend(points.values(), points.keys(), loc="outside upper right", ncols=2)
    return figure


def check_picture(path: Path, overwrite: bool) -> None:
    """Raise an `InputError` unless a plot can be saved at this path. Call it before any slow work."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: is not an image format that stepin writes. End its name with .png, .svg or .pdf.")
    check_free(path, overwrite)


def save_picture(figure: "Figure", path: Path, overwrite: bool) -> None:
    """Write the figure atomically, in the format that the path's suffix names."""
    with plot_style(), staged(path, overwrite) as draft:
        figure.savefig(draft, dpi=150)
