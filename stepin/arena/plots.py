"""The arena's plots. Each model has the same colour and marker in all of them."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ope.display.plots import BLUE, GREY, INK, ORANGE, RED, drawing, interval_rows, label

MAX_SERIES = 7
_COLOURS = (BLUE, ORANGE, "#009E73", RED, "#CC79A7", "#56B4E9", INK)
_MARKERS = "osD^vPX"


def _style(place: int) -> dict[str, Any]:
    return {"color": _COLOURS[place], "marker": _MARKERS[place], "markersize": 5}


def _legend(figure: Figure, handles: list[Any], models: list[str]) -> None:
    """Add a legend. The names are passed explicitly, since matplotlib hides a label that starts with an underscore."""
    columns = 4 if max(map(len, models)) < 14 else 2
    figure.legend(handles, list(map(label, models)), loc="outside upper center", ncols=columns)


def leaderboard(table: pd.DataFrame) -> Figure:
    """Plot each model's net, its interval and its shrunk estimate."""
    with drawing(1.4 + 0.36 * len(table)) as (figure, axes):
        rows = np.arange(len(table))
        interval_rows(axes, table["model"], "Net improvement")
        axes.hlines(rows, table["low"], table["high"], color=BLUE, linewidth=1.8)
        axes.plot(table["net"], rows, "o", color=BLUE, label="estimate, with its 95% interval")
        axes.plot(table["shrunk"], rows, "|", color=RED, markersize=13, label="shrunk towards the rest")
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def radar(by_dimension: pd.DataFrame, models: list[str]) -> Figure:
    """Plot the nets of these models on each dimension, with one axis for each."""
    nets = by_dimension.pivot_table("net", "dimension", "model", sort=False, dropna=False)
    angles = np.linspace(0, 2 * np.pi, len(nets) + 1)
    radius = 1.3 * (np.nanmax(np.abs(nets[models])) or 1.0)
    with drawing(5.0, projection="polar", theta_offset=np.pi / 2, theta_direction=-1) as (figure, axes):
        axes.plot(np.linspace(0, 2 * np.pi, 200), np.zeros(200), "--", color=GREY)
        lines = [axes.plot(angles, np.resize(nets[name], len(angles)), **_style(k))[0] for k, name in enumerate(models)]
        axes.set_xticks(angles[:-1], [name.replace("_", " ") for name in nets.index])
        axes.set_ylim(-radius, radius)
        axes.set_yticks([tick for tick in MaxNLocator(4).tick_values(-radius, radius) if abs(tick) < radius])
        axes.tick_params(axis="x", pad=26)
        axes.tick_params(axis="y", labelsize=8, labelcolor=GREY)
        _legend(figure, lines, models)
    return figure


def trends(table: pd.DataFrame, models: list[str]) -> Figure:
    """Plot the nets of these models in each window of time, with a ring round each drift alarm."""
    if table["end"].dtype != float:
        table = table.assign(end=pd.to_datetime(table["end"]))
    with drawing(4.0) as (figure, axes):
        lines = []
        for k, model in enumerate(models):
            own = table[table["model"] == model]
            axes.fill_between(own["end"], own["low"], own["high"], color=_COLOURS[k], alpha=0.1, linewidth=0)
            lines += axes.plot(own["end"], own["net"], **_style(k))
        alarms = table[table["alarm"] & table["model"].isin(models)]
        if len(alarms):
            lines += axes.plot(alarms["end"], alarms["net"], "o", markersize=13, fillstyle="none", color=INK)
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set(xlabel="End of the window", ylabel="Net improvement")
        axes.tick_params(axis="x", rotation=20)
        _legend(figure, lines, [*models, "drift alarm"] if len(alarms) else models)
    return figure


def costs(table: pd.DataFrame) -> Figure:
    """Plot each model's net and its interval against its cost per session."""
    with drawing(3.8) as (figure, axes):
        points = []
        for k, row in enumerate(table.itertuples()):
            axes.vlines(row.cost, row.low, row.high, color=_COLOURS[k])
            points += axes.plot(row.cost, row.net, linestyle="", **_style(k))
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set(xlabel="Cost per session", ylabel="Net improvement", xlim=(min(0, table["cost"].min()), None))
        _legend(figure, points, table["model"].tolist())
    return figure
