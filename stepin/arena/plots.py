"""An arena's figures. Each model keeps one colour and one shape throughout."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ope.display.plots import BLUE, GREY, INK, ORANGE, RED, drawing, interval_rows, label

MOST_SERIES = 7
_COLOURS, _SHAPES = (BLUE, ORANGE, "#009E73", RED, "#CC79A7", "#56B4E9", INK), "osD^vPX"


def _style(place: int) -> dict[str, Any]:
    return {"color": _COLOURS[place], "marker": _SHAPES[place], "markersize": 5}


def _legend(figure: Figure, handles: list[Any], models: list[str]) -> None:
    """Names are passed apart, since matplotlib would hide one that starts with an underscore."""
    figure.legend(
        handles, list(map(label, models)), loc="outside upper center", ncols=4 if max(map(len, models)) < 14 else 2
    )


def leaderboard(table: pd.DataFrame) -> Figure:
    with drawing(1.4 + 0.36 * len(table)) as (figure, axes):
        rows = np.arange(len(table))
        interval_rows(axes, table["model"], "Net improvement")
        axes.hlines(rows, table["low"], table["high"], color=BLUE, linewidth=1.8)
        axes.plot(table["net"], rows, "o", color=BLUE, label="estimate, with its 95% interval")
        axes.plot(table["shrunk"], rows, "|", color=RED, markersize=13, label="shrunk towards the rest")
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def radar(by_dimension: pd.DataFrame, models: list[str]) -> Figure:
    nets = by_dimension.pivot_table("net", "dimension", "model", sort=False, dropna=False)
    angles, reach = np.linspace(0, 2 * np.pi, len(nets) + 1), 1.3 * (np.nanmax(np.abs(nets[models])) or 1.0)
    with drawing(5.0, projection="polar", theta_offset=np.pi / 2, theta_direction=-1) as (figure, axes):
        axes.plot(np.linspace(0, 2 * np.pi, 200), np.zeros(200), "--", color=GREY)
        lines = [
            axes.plot(angles, np.resize(nets[model], len(angles)), **_style(k))[0] for k, model in enumerate(models)
        ]
        axes.set_xticks(angles[:-1], [name.replace("_", " ") for name in nets.index])
        axes.set_ylim(-reach, reach)
        axes.set_yticks([tick for tick in MaxNLocator(4).tick_values(-reach, reach) if abs(tick) < reach])
        axes.tick_params(axis="x", pad=26)
        axes.tick_params(axis="y", labelsize=8, labelcolor=GREY)
        _legend(figure, lines, models)
    return figure


def trends(table: pd.DataFrame, models: list[str]) -> Figure:
    ends = table["end"] if table["end"].dtype == float else pd.to_datetime(table["end"])
    with drawing(4.0) as (figure, axes):
        lines = []
        for k, model in enumerate(models):
            own = table["model"] == model
            axes.fill_between(
                ends[own], table["low"][own], table["high"][own], color=_COLOURS[k], alpha=0.1, linewidth=0
            )
            lines += axes.plot(ends[own], table["net"][own], **_style(k))
        alarms = table["alarm"] & table["model"].isin(models)
        lines += axes.plot(ends[alarms], table["net"][alarms], "o", markersize=13, fillstyle="none", color=INK)
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set(xlabel="End of the window", ylabel="Net improvement")
        axes.tick_params(axis="x", rotation=20)
        _legend(figure, lines[: len(models) + alarms.any()], [*models, *["drift alarm"] * int(alarms.any())])
    return figure


def costs(table: pd.DataFrame) -> Figure:
    with drawing(3.8) as (figure, axes):
        points = []
        for k, row in enumerate(table.itertuples()):
            axes.vlines(row.cost, row.low, row.high, color=_COLOURS[k])
            points += axes.plot(row.cost, row.net, linestyle="", **_style(k))
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set(xlabel="Cost per session", ylabel="Net improvement", xlim=(min(0, table["cost"].min()), None))
        _legend(figure, points, table["model"].tolist())
    return figure
