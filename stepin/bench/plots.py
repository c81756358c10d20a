"""A benchmark's figures."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ope.display.plots import BLUE, INK, ORANGE, drawing, interval_rows, label

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def standings(table: pd.DataFrame) -> "Figure":
    names = list(table["estimator"].unique())
    with drawing(1.5 + 0.32 * len(names), 1, 2, 1) as (figure, errors):
        coverage = figure.add_subplot(1, 2, 2)
        for axes, column, title, aim in (
            (errors, "relative_rmse", "Error over the best one's", 1),
            (coverage, "coverage", "Coverage of 95% intervals", 0.95),
        ):
            interval_rows(axes, names, title, aim)
            for verdicts, colour, marker, shift in ((True, BLUE, "o", -0.13), (False, ORANGE, "s", 0.13)):
                rows = table[table["verdicts"] == verdicts].set_index("estimator").reindex(names)
                meaning = ("without", "with shadow verdicts")[verdicts] if axes is errors else None
                axes.scatter(rows[column], np.arange(len(names)) + shift, color=colour, marker=marker, label=meaning)
        errors.set_xscale("log", base=2)
        errors.set_xlim(0.93, max(2.1, errors.get_xlim()[1]))  # so that a small difference looks small
        errors.xaxis.set_major_formatter("{x:g}")
        coverage.tick_params(labelleft=False)
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def crowded(names: list[str]) -> bool:
    """Whether a grid's headings must slant, and a phone must scroll it."""
    return len(names) > 5


def grid(table: pd.DataFrame, names: list[str], column: str) -> "Figure":
    """A row per setting and a column per estimator. Darker is worse, and each cell has its number."""
    cells = table.pivot(index=["scenario", "level"], columns="estimator", values=column)
    cells = cells.reindex(pd.MultiIndex.from_frame(table[["scenario", "level"]].drop_duplicates()))[names]
    values = cells.to_numpy()
    badness = np.clip((0.93 - values) / 0.4 if column == "coverage" else np.log2(values) / 3, 0, 1)
    with drawing(1.1 + 0.25 * len(cells)) as (figure, axes):
        axes.pcolormesh(np.nan_to_num(badness), cmap="Oranges", vmin=0, vmax=1, edgecolors="white", linewidth=1)
        for (row, place), value in np.ndenumerate(values):
            text = (
                "-" if np.isnan(value) else f"{value:.0%}" if column == "coverage" else f"{value:.{1 * (value < 10)}f}"
            )
            colour = "white" if badness[row, place] > 0.6 else INK
            axes.text(place + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=9)
        axes.set_xticks(
            np.arange(len(names)) + 0.5,
            map(label, names),
            rotation=40 * crowded(names),
            ha="left" if crowded(names) else "center",
        )
        axes.set_yticks(
            np.arange(len(cells)) + 0.5, [f"{scenario}: {level}" for scenario, level in cells.index], size=9
        )
        axes.set_ylim(len(cells), 0)
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)
    return figure
