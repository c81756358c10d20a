"""What each amount of reviewing can gain."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result, with_diagnostics
from ope.display.plots import BLUE, GREY, ORANGE, drawing
from ope.prices import cost_by_treatment
from policies.learning.course import Course, side_by_side, widened
from policies.learning.learners import learner_named
from policies.learning.pricing import at_rate
from policies.learning.training import ITERATIONS
from policies.routers.router import described

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHARES = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)  # of what the router would spend if reviews were free


@dataclass(frozen=True, eq=False, repr=False)
class Frontier(Result):
    """One row per amount of reviewing, from least to most. `train(budget=reviews)` gives such a router."""

    _headline = ("reviews", "spent", "gain", "low", "high", "net_gain", "net_low", "net_high", "price")

    def plot(self) -> "Figure":
        table = self.table
        with drawing(4.0) as (figure, axes):
            axes.fill_between(table["reviews"], table["low"], table["high"], color=BLUE, alpha=0.15, linewidth=0)
            axes.plot(table["reviews"], table["gain"], "o-", color=BLUE, label="gain, with its 95% interval")
            if table["spent"].any():
                axes.plot(table["reviews"], table["net_gain"], "s--", color=ORANGE, label="gain less cost")
            axes.axhline(0, color=GREY, linewidth=0.8)
            axes.set(xlabel="Reviews per episode", ylabel="Gain over the baseline", xlim=(0, None))
            axes.grid()
            figure.legend(loc="outside upper center", ncols=2)
        return figure


def frontier(
    log: ope.Log,
    learner: str = "tree",
    *,
    cost: float | Sequence[float] = 0.0,
    depth: int = 2,
    seed: int = 0,
    outcome: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
    features: Iterable[str] | None = None,
) -> Frontier:
    """The cross-fitted gain of a router at each of a range of budgets. The arguments are those of `train`."""
    costs, learn = cost_by_treatment(cost, log.n_arms), learner_named(learner, depth, seed)
    course, free = Course.of(log.settled(), outcome, features, cluster, shadow), np.zeros(len(costs))
    prices = np.maximum(costs / costs.max(), 0.01) if costs.any() else 1.0
    lessons = course.lessons(course.outcome, lambda _: costs, ITERATIONS, folds=True)
    learned = side_by_side(learn, lessons)
    most = at_rate(learned[0], lessons[0], free, np.inf, prices).rate(prices)
    rates = dict.fromkeys(share * most for share in _SHARES)
    points = {
        str(k): [at_rate(each, lessons[0], free, rate, prices) for each in learned] for k, rate in enumerate(rates)
    }
    result = course.cross_fitted({name: [each.chances for each in point[1:]] for name, point in points.items()})
    rows = []
    for (name, point), row in zip(points.items(), result.to_frame().to_dict("records"), strict=True):
        figures = {"reviews": row["reviews"], "spent": result.spent(name, cost)}
        figures |= widened(result.gain(name)).columns("gain") | widened(result.net_gain(name, cost)).columns(
            "net_gain", "net_"
        )
        about = {"price": float(point[0].charges.max()), "rule": described(point[0].model(), learner)}
        rows.append(figures | about | {"diagnostics": result._diagnostics(name)})
    table = pd.DataFrame(rows)
    table = with_diagnostics(table.assign(point=[f"{reviews:.2f} reviews" for reviews in table["reviews"]]), "point")
    notes = (
        f"Gains in {course.outcome} are over {str(course.support.baseline)!r}, by the {learner} learner, and "
        "cross-fitted. Each interval is for its own row: the best row looks better than it is, so confirm it.",
        "price is the cost of a review at which that row is the best; with several arms, of the dearest.",
        course.clusters.announce(),
    )
    return Frontier(table.drop(columns="point"), notes)
