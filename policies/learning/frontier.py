"""`frontier`: the gain that a router can reach at each review budget."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result, with_diagnostics
from ope.display.plots import BLUE, GREY, ORANGE, drawing
from ope.prices import cost_by_treatment
from policies.learning.budgets import limit_rate
from policies.learning.cross_fitting import CrossFitting, double_variance, in_parallel
from policies.learning.learners import learner_named
from policies.learning.training import ITERATIONS
from policies.routers.router import describe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHARES = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)  # of the reviews that the router would make if they were free


@dataclass(frozen=True, eq=False, repr=False)
class Frontier(Result):
    """The result of `frontier`. To get the router of one row, call `train` with that row's `reviews` as its `budget`.

    Attributes:
        table: One row per budget, from the fewest reviews to the most. It has the `reviews` per episode, their cost
            (`spent`), the `gain` and `net_gain` with 95% intervals, the router's `rule`, and the cost of a review at
            which that row would be the best (`price`). `better` gives the outcome's direction, and `trusted`,
            `diagnostics` and `note` say whether the row can be relied on.
        notes: Sentences that explain the table.
    """

    _headline = ("reviews", "spent", "gain", "low", "high", "net_gain", "net_low", "net_high", "price")

    def plot(self) -> "Figure":
        """Draw the gain, with its interval, against the reviews per episode.

        Returns:
            A matplotlib figure.
        """
        table = self.table
        with drawing(4.0) as (figure, axes):
            axes.fill_between(table["reviews"], table["low"], table["high"], color=BLUE, alpha=0.15, linewidth=0)
            axes.plot(table["reviews"], table["gain"], "o-", color=BLUE, label="gain, with its 95% interval")
            if table["spent"].any():
                axes.plot(table["reviews"], table["net_gain"], "s--", color=ORANGE, label="gain net of cost")
            axes.axhline(0, color=GREY, linewidth=0.8)
            label = f"Gain over the baseline ({table['better'].iloc[0]} is better)"
            axes.set(xlabel="Reviews per episode", ylabel=label, xlim=(0, None))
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
    """Estimate, by cross-fitting, what a router would gain at each of up to eight review budgets.

    Args:
        log: A log of a randomized trial. If it declares the outcome `lower_is_better`, the routers minimise it.
        learner: "tree", "lightgbm", "torch" or "recurrent".
        cost: The cost of a review in units of the outcome: one number, or one for each treatment.
        depth: The greatest depth of a tree, from 1 to 3.
        seed: The seed for a network's training.
        outcome: The outcome to improve. By default it is the primary one.
        cluster: The unit of independence: "task", "episode" or another column. By default, tasks if there are any.
        shadow: "auto" uses shadow verdicts if the log's tests allow it, and "off" never does.
        features: The features that the routers may read. By default they may read all.

    Returns:
        A `Frontier` with one row per budget.

    Examples:
        >>> import policies, sim
        >>> result = policies.frontier(sim.simulate("tabular", 300), cost=0.02, depth=1)
        >>> table = result.to_frame()[["reviews", "net_gain", "rule"]]
    """
    costs, learn = cost_by_treatment(cost, log.n_arms), learner_named(learner, depth, seed)
    setup = CrossFitting.of(log.settled(), outcome, features, cluster, shadow)
    training_sets = setup.training_sets(setup.outcome, lambda _: costs, ITERATIONS, with_folds=True)
    fitted, data = in_parallel(learn, training_sets), training_sets[0]

    # Budgets count each treatment's reviews in proportion to its cost.
    prices = np.maximum(costs / costs.max(), 0.01) if costs.any() else 1.0
    free = np.zeros(len(costs))
    greatest_rate = limit_rate(fitted[0], data, free, np.inf, prices).rate(prices)
    rates = dict.fromkeys(share * greatest_rate for share in _SHARES)
    points = {str(rate): [limit_rate(each, data, free, rate, prices) for each in fitted] for rate in rates}
    result = setup.evaluate_out_of_fold({name: [each.probabilities for each in points[name][1:]] for name in points})
    rows = []
    for name, reviews in zip(points, result.table["reviews"], strict=True):
        row = {"point": f"{reviews:.2f} reviews", "reviews": reviews, "spent": result.spent(name, cost)}
        row |= double_variance(result.gain(name)).columns("gain")
        row |= double_variance(result.net_gain(name, cost)).columns("net_gain", "net_")
        row |= {"price": points[name][0].thresholds.max(), "rule": describe(points[name][0].model(), learner)}
        rows.append(row | {"better": setup.outcome.better, "diagnostics": result._diagnostics(name)})
    notes = (
        f"Gains in {setup.outcome.name} are over {str(setup.mask.baseline)!r}, for the {learner} learner, and are "
        "cross-fitted. Each interval holds for its own row only. The best row looks better than it is, so confirm it.",
        "price is the cost of a review at which that row is the best. With several treatments, it is the cost of the "
        "most expensive one.",
        setup.clusters.announce(),
        setup.outcome.direction_note,
    )
    return Frontier(with_diagnostics(pd.DataFrame(rows), "point").drop(columns="point"), notes)
