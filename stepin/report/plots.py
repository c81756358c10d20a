"""The report's plots. Effects and gains keep the outcome's own sign, and each axis says which way is better."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ope.display.plots import BLUE, GREY, INK, ORANGE, RED, drawing, interval_rows, label, name_at_side
from stepin.findings import Findings


def _intervals(axes: Axes, y: Any, estimates: pd.DataFrame, colour: str, marker: str, name: str) -> None:
    """Draw a point and a line at each height `y`, from the three columns of `estimates`: value, low and high."""
    value, low, high = estimates.to_numpy(dtype=float).T
    axes.hlines(y, low, high, color=colour, linewidth=1.8)
    axes.scatter(value, y, color=colour, marker=marker, s=34, zorder=3, label=name)


def _mark_unknown(axes: Axes, estimates: pd.Series) -> None:
    for row in np.flatnonzero(estimates.isna()):
        axes.annotate("no estimate", (0, row), (6, 0), textcoords="offset points", va="center", color=GREY)


def _axis_title(quantity: str, findings: Findings) -> str:
    return f"{quantity}\n({'percentage points; ' if findings.units.is_rate else ''}{findings.outcome.better} is better)"


def _row_names(table: pd.DataFrame, column: str) -> list[str]:
    """Mark the rows that are not trusted. The dagger comes first, because a long name is cut short."""
    return [name if trusted else f"† {name}" for name, trusted in zip(table[column], table["trusted"], strict=True)]


def forest(effects: pd.DataFrame, findings: Findings) -> Figure:
    """Plot each group's effect, coloured by whether its whole interval is on the good or the bad side of 0."""
    with drawing(1.4 + 0.3 * len(effects)) as (figure, axes):
        interval_rows(axes, _row_names(effects, "group"), _axis_title("Effect of one review", findings))
        estimates = effects[["effect", "low", "high"]] * findings.units.scale
        improvement = findings.outcome.sign * estimates[["low", "high"]]
        helps, hurts = (improvement > 0).all(axis=1), (improvement < 0).all(axis=1)
        known = effects["effect"].notna()
        _mark_unknown(axes, effects["effect"])
        for rows, colour, marker, meaning in (
            (helps, BLUE, "o", "helps"),
            (~helps & ~hurts & known, GREY, "s", "unclear"),
            (hurts, RED, "v", "hurts"),
        ):
            if rows.any():
                _intervals(axes, np.flatnonzero(rows), estimates[rows], colour, marker, meaning)
        if known.any():
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    return figure


def gains(findings: Findings) -> Figure:
    """Plot each policy's estimated gain. A study's table also has direct rollouts and the truth to draw."""
    table, scale = findings.table.iloc[1:], findings.units.scale
    y = np.arange(len(table))
    simulated = "true_gain" in table
    with drawing(1.5 + (0.42 if simulated else 0.3) * len(table)) as (figure, axes):
        interval_rows(axes, _row_names(table, "policy"), _axis_title(f"Gain over {label(findings.baseline)}", findings))
        estimated = table[["gain", "low", "high"]] * scale
        _intervals(axes, y - 0.16 if simulated else y, estimated, BLUE, "o", "estimated from the log")
        _mark_unknown(axes, table["gain"])
        if simulated:
            direct = table[["direct_gain", "direct_low", "direct_high"]] * scale
            _intervals(axes, y + 0.16, direct, ORANGE, "s", "direct rollouts")
            axes.scatter(table["true_gain"] * scale, y, color=INK, marker="|", s=380, zorder=4, label="truth")
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, markerscale=0.8)
    return figure


def frontier(findings: Findings) -> Figure:
    """Plot each policy's gain against its reviews, with the line on which a gain just pays for the reviews."""
    baseline_reviews, scale = findings.table["priced_reviews"].iloc[0], findings.units.scale
    table = findings.table.dropna(subset="gain").sort_values("gain")
    with drawing(max(3.8, 0.9 + 0.26 * len(table))) as (figure, axes):
        reviews, gain = table["priced_reviews"].to_numpy(), table["gain"].to_numpy() * scale
        colours = [RED if chosen else BLUE for chosen in table["chosen"]]
        axes.vlines(reviews, table["low"] * scale, table["high"] * scale, color=colours, alpha=0.35)
        span = np.array([0, max(reviews.max(), 0.1) * 1.04])
        if findings.cost > 0:
            # Unlike a plotted line, this does not stretch the axis to the cost of the policy that reviews the most.
            slope = findings.outcome.sign * findings.cost * scale
            axes.axline((baseline_reviews, 0), slope=slope, linestyle="--", color=GREY, label="break-even")
        for k, (name, chosen) in enumerate(zip(table["policy"], table["chosen"], strict=True)):
            style: dict[str, Any] = {"marker": "D", "zorder": 4, "label": "chosen"} if chosen else {"zorder": 3}
            axes.scatter(reviews[k], gain[k], color=colours[k], **style)
            name_at_side(axes, name, (reviews[k], gain[k]), (k + 0.5) / len(table), bold=chosen)
        weighted = "" if np.allclose(reviews, table["reviews"]) else ", each weighted by its price"
        axes.set(xlabel=f"Reviews per episode{weighted}", xlim=(-0.03 * span[1], span[1]))
        axes.set_ylabel(_axis_title("Gain", findings))
        axes.axhline(0, color=INK, linewidth=0.8)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figure
