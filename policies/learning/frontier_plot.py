"""The plot of a `Frontier`."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ope.arrays import Floats
from ope.display.plots import BLUE, GREY, ORANGE, drawing, label, name_at_side

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LABELS = 12


def plot_frontier(routers: pd.DataFrame, arms: pd.DataFrame, spent_label: str) -> "Figure":
    """Draw each router's value and each fixed arm's, against money if `spent_label` is given, or else reviews."""
    column, better = "spent" if spent_label else "reviews", routers["better"].iloc[0]
    arms = arms.dropna(subset=[column, "value"])
    points = arms[[column, "value"]].to_numpy(dtype=float)
    hull = _best_mixes(points * [1, -1 if better == "lower" else 1])
    with drawing(4.4) as (figure, axes):
        x = routers[column]
        axes.plot(x, routers["value"], "o-", color=BLUE, zorder=3, label="router, with its 95% interval")
        axes.fill_between(x, routers["value_low"], routers["value_high"], color=BLUE, alpha=0.15, linewidth=0)
        if len(points) and points[:, 0].max() > x.max():  # a larger budget would not be used
            axes.plot([x.max(), points[:, 0].max()], [routers["value"].iloc[-1]] * 2, ":", color=BLUE)
        axes.plot(*points[hull].T, "--", color=GREY, label="random mixes of fixed arms")
        for trusted, part in arms.groupby("trusted"):
            name = "a fixed arm" if trusted else "a fixed arm, not trusted"
            axes.plot(
                part[column], part["value"], "s", color=ORANGE, mfc=ORANGE if trusted else "white", ms=5, label=name
            )
        named = list(range(len(points))) if len(points) <= _MAX_LABELS else hull[:_MAX_LABELS]
        for place, k in enumerate(sorted(named, key=lambda k: points[k, 1])):
            arm = arms["arm"].iloc[k]
            name_at_side(
                axes, arm if isinstance(arm, str) else f"arm {arm}", tuple(points[k]), (place + 0.5) / len(named)
            )
        axes.set(
            xlabel=spent_label or "Reviews per episode",
            ylabel=f"Mean {label(routers['outcome'].iloc[0])} ({better} is better)",
        )
        axes.locator_params(axis="x", nbins=6)  # small sums of money have long tick labels
        axes.grid()
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def _best_mixes(points: Floats) -> list[int]:
    """Return the upper convex hull of (cost, value) points. Each segment mixes two arms at random, by episode."""
    hull: list[int] = []
    for k in np.lexsort((-points[:, 1], points[:, 0])).tolist():
        if hull and points[k, 0] == points[hull[-1], 0]:
            continue
        while len(hull) > 1 and np.linalg.det(points[[hull[-1], k]] - points[hull[-2]]) >= 0:
            hull.pop()
        hull.append(k)
    return hull
