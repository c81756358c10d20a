"""The report's figures, as SVG."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch

from ope.display.plots import BLUE, GREY, INK, ORANGE, RED, drawing, interval_rows, label
from stepin.answer import Units


def _intervals(axes: Axes, y: Any, figures: pd.DataFrame, colour: Any, marker: str, name: str | None = None) -> None:
    value, low, high = figures.to_numpy(dtype=float).T
    axes.hlines(y, low, high, color=colour, linewidth=1.8)
    axes.scatter(value, y, color=colour, marker=marker, s=34, zorder=3, label=name)


def _unit(units: Units) -> str:
    return ", percentage points" if units.is_rate else ""


def forest(effects: pd.DataFrame, units: Units) -> Figure:
    with drawing(1.2 + 0.3 * len(effects)) as (figure, axes):
        interval_rows(axes, effects["group"], f"Effect of one review{_unit(units)}")
        helps, hurts = (effects["low"] > 0).to_numpy(), (effects["high"] < 0).to_numpy()
        known = effects["effect"].notna().to_numpy()
        for row in np.flatnonzero(~known):
            axes.annotate("no estimate", (0, row), (6, 0), textcoords="offset points", va="center", color=GREY)
        for rows, colour, marker, meaning in (
            (helps, BLUE, "o", "helps"),
            (~helps & ~hurts & known, GREY, "s", "unclear"),
            (hurts, RED, "v", "hurts"),
        ):
            if rows.any():
                figures = effects.loc[rows, ["effect", "low", "high"]] * units.scale
                _intervals(axes, np.flatnonzero(rows), figures, colour, marker, meaning)
        if known.any():
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    return figure


def gains(table: pd.DataFrame, units: Units, baseline: str) -> Figure:
    y = np.arange(len(table))
    checked = "true_gain" in table
    with drawing(1.3 + (0.42 if checked else 0.3) * len(table)) as (figure, axes):
        interval_rows(axes, table["policy"], f"Gain over {label(baseline)}{_unit(units)}")
        _intervals(
            axes,
            y - 0.16 * checked,
            table[["gain", "low", "high"]] * units.scale,
            BLUE,
            "o",
            "estimated from the log",
        )
        if checked:
            direct = table[["direct_gain", "direct_low", "direct_high"]] * units.scale
            _intervals(axes, y + 0.16, direct, ORANGE, "s", "direct rollouts")
            axes.scatter(table["true_gain"] * units.scale, y, color=INK, marker="|", s=380, zorder=4, label="truth")
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, markerscale=0.8)
    return figure


def frontier(table: pd.DataFrame, units: Units, cost: float) -> Figure:
    """The first row is the baseline. Names stand in a column at the side, where they cannot collide."""
    start = float(table["priced_reviews"].iloc[0])
    table = table.dropna(subset="gain").sort_values("gain")
    with drawing(max(3.8, 0.9 + 0.26 * len(table))) as (figure, axes):
        reviews, gain = table["priced_reviews"].to_numpy(), table["gain"].to_numpy() * units.scale
        colours = [RED if chosen else BLUE for chosen in table["chosen"]]
        axes.vlines(reviews, table["low"] * units.scale, table["high"] * units.scale, color=colours, alpha=0.35)
        span = np.array([0, max(reviews.max(), 0.1) * 1.04])
        if cost > 0:
            axes.plot(span, (span - start) * cost * units.scale, "--", color=GREY, label="cost of the reviews")
        for k, (name, chosen) in enumerate(zip(table["policy"], table["chosen"], strict=True)):
            axes.scatter(
                reviews[k],
                gain[k],
                color=colours[k],
                marker="D" if chosen else "o",
                zorder=4 if chosen else 3,
                label="chosen" if chosen else None,
            )
            row = (k + 0.5) / len(table)
            axes.text(1.05, row, label(name), transform=axes.transAxes, va="center", weight="bold" if chosen else None)
            leader = ConnectionPatch((reviews[k], gain[k]), (1.04, row), "data", "axes fraction", axesA=axes)
            leader.set(color="#c4c8cf", linewidth=0.7, zorder=1, in_layout=False)
            axes.add_artist(leader)
        weighted = "" if np.allclose(reviews, table["reviews"]) else ", each weighted by its price"
        axes.set(xlabel=f"Reviews per episode{weighted}", ylabel=f"Gain{_unit(units)}", xlim=(-0.03 * span[1], span[1]))
        axes.axhline(0, color=INK, linewidth=0.8)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figure
