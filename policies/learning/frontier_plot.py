"""The plot of a `Frontier`."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ope.arrays import Floats
from ope.display.plots import BLUE, GREY, ORANGE, drawing, label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LABELS = 8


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
        for k in range(len(points)) if len(points) <= _MAX_LABELS else hull[:_MAX_LABELS]:
            arm, is_right = arms["arm"].iloc[k], points[k, 0] > points[:, 0].min() + 0.7 * np.ptp(points[:, 0])
            name = label(arm) if isinstance(arm, str) else f"arm {arm}"
            offset, side = ((2, 6), "right") if is_right else ((6, -11), "left")
            axes.annotate(name, points[k], offset, textcoords="offset points", fontsize="small", ha=side)
        axes.set(
            xlabel=spent_label or "Reviews per episode",
            ylabel=f"Mean {label(routers['outcome'].iloc[0])} ({better} is better)",
        )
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
