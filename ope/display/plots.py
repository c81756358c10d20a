"""One look for every figure. Colours are Okabe and Ito's, and each series should also have its own shape."""

import io
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ope.errors import InputError
from ope.files.writing import check_free, staged

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, RED, GREY, INK = "#0072B2", "#E69F00", "#D55E00", "#7a7f87", "#1c2330"
_WIDTH, _MOST_ROWS = 6.6, 60
_LONGEST_LABEL = 28
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stepin",
    "text.parse_math": False,  # a $ in a user's label is just a $
    "font.family": "sans-serif",
    "font.size": 10.5,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e8ec",
    "legend.frameon": False,
}


@contextmanager
def styled() -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser draws the text, with its own fonts
        yield


@contextmanager
def drawing(height: float, *place: int, **axes: Any) -> Iterator[tuple["Figure", "Axes"]]:
    from ope.display.figure import ShownFigure

    with styled():
        figure = ShownFigure(figsize=(_WIDTH, height), layout="constrained")
        yield figure, figure.add_subplot(*place, **axes)


def as_svg(figure: "Figure") -> str:
    """For use inside a page."""
    with styled():
        figure.savefig(
            svg := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def label(name: object) -> str:
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "\u2026"


def interval_rows(axes: "Axes", names: Collection[object], xlabel: str, reference: float | None = 0) -> None:
    axes.set_yticks(range(len(names)), [label(name) for name in names])
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel=xlabel)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    if reference is not None:
        axes.axvline(reference, color=INK, linewidth=0.8)


def estimates(rows: pd.DataFrame, title: str, same_units: bool = True) -> "Figure":
    """The first few rows' `name` and `value`, with any `low` and `high`, and apart by any `panel`."""
    title += ", with 95% intervals" * ("low" in rows) + f" (the first {_MOST_ROWS} rows)" * (len(rows) > _MOST_ROWS)
    rows = rows.head(_MOST_ROWS)
    panels = list(rows.groupby("panel", sort=False, dropna=False)) if "panel" in rows else [("", rows)]
    with drawing(0.45 + 0.65 * len(panels) + 0.3 * len(rows), len(panels), 1, 1) as (figure, first):
        scale = first if same_units else None
        every = [first, *(figure.add_subplot(len(panels), 1, k + 1, sharex=scale) for k in range(1, len(panels)))]
        for axes, (heading, part) in zip(every, panels, strict=True):
            interval_rows(axes, part["name"], title if axes is every[-1] else "")
            axes.set_title(label(heading), loc="left", size="medium", weight="bold")
            if "low" in part:
                axes.hlines(range(len(part)), part["low"], part["high"], color=BLUE, linewidth=1.8)
            axes.plot(part["value"].to_numpy(), range(len(part)), "o", color=BLUE)
    return figure


def check_picture(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: is not a kind of picture that stepin draws. End its name with .png, .svg or .pdf.")
    check_free(path, overwrite)


def save_picture(figure: "Figure", path: Path, overwrite: bool) -> None:
    with styled(), staged(path, overwrite) as draft:
        figure.savefig(draft, dpi=150)
