"""`frontier`: the outcome that a router can reach at each budget, of reviews or of money."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import ope
from ope.analysis.results import Result, with_diagnostics
from ope.arrays import Floats
from ope.diagnostics import Code
from ope.errors import InputError, gathered_warnings, shown
from ope.inference.estimate import UNKNOWN
from ope.log.outcomes import cost_names
from ope.prices import Cost
from ope.workers import in_parallel
from policies.learning.arm_features import ArmFeatures
from policies.learning.budgets import Budgets, OperatingPoint, first_guess
from policies.learning.cross_fitting import CrossFitting, double_variance
from policies.learning.frontier_plot import plot_frontier
from policies.learning.learners import learner_named
from policies.learning.objective import Objective
from policies.learning.preparation import Preparation
from policies.learning.spending import Spending
from policies.learning.training import ITERATIONS
from policies.learning.training_set import Learner, TrainingSet
from policies.routers.router import describe
from policies.utility import REVIEWS, result_column

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The budgets, as shares of the way from the cheapest arm to what the router would spend if spending were free.
_SHARES = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
_MAX_FIXED_ARMS = 50  # each is evaluated on every arm's column, so evaluating all would take quadratic time
_SPENT = "spent"
_PRICE_NOTE = (
    "price is the cost of a review at which that row is the best. With several treatments, it is the cost of the most "
    "expensive one."
)
_MULTIPLIER_NOTE = (
    "multiplier is what one unit of spending must be worth, in units of the outcome, for that row to be the best."
)


@dataclass(frozen=True, eq=False, repr=False)
class Frontier(Result):
    """The result of `frontier`. docs/policies.md says how to train the router of one row.

    Attributes:
        table: One row per budget, from the least to the most. It has the `reviews` and the money `spent` per episode,
            the outcome's `value`, the `gain` and `net_gain`, each with a 95% interval, and the router's `rule`.
            `multiplier` is what one unit of `spent` must be worth, in units of the outcome, for that row to be the
            best, and `price` is the same for one review, unless the budgets are of money. `better` gives the
            outcome's direction, and `trusted`, `diagnostics` and `note` say whether the row can be relied on.
        notes: Sentences that explain the table.
        arms: The same estimates for always taking one `arm`. Of more than 50 arms, it has those that look best for
            their cost.
    """

    arms: pd.DataFrame
    _spent_label: str  # the title of the money axis, or "" if only reviews are counted

    _headline = ("reviews", "spent", "value", "gain", "low", "high", "net_gain", "net_low", "net_high", "price")

    def _summaries(self) -> list[pd.DataFrame]:
        """Where the budgets are of money, print the multipliers, and the fixed arms too."""
        main, *others = super()._summaries()
        if self.table["price"].notna().any():
            return [main, *others]
        fixed = self.arms[["arm", "spent", "value", "value_low", "value_high", "trusted"]]
        return [main.assign(multiplier=self.table["multiplier"]), fixed, *others]

    def plot(self) -> "Figure":
        """Draw the outcome against money, beside each fixed arm and the best random mixes of fixed arms.

        Returns:
            A matplotlib figure. If no arm has a price, its axis is the reviews per episode.
        """
        return plot_frontier(self.table, self.arms, self._spent_label)


def frontier(
    log: ope.Log,
    learner: str = "tree",
    *,
    cost: Cost = 0.0,
    depth: int = 2,
    seed: int = 0,
    outcome: str | None = None,
    cluster: str | None = None,
    shadow: str | bool = "auto",
    features: Iterable[str] | None = None,
    spend: str | None = None,
    arm_features: ArmFeatures | None = None,
) -> Frontier:
    """Estimate, by cross-fitting, what a router would achieve at each of several budgets.

    The budgets run from the cheapest arm up to what the router would spend if spending were free.

    Args:
        log: A log of a randomized trial. If it declares the outcome `lower_is_better`, the routers minimise it.
        learner: "tree", "lightgbm", "torch" or "recurrent".
        cost: The arms' prices, in any form that `train` takes. `net_gain` takes them to be in units of the outcome.
        depth: The greatest depth of a tree, from 1 to 3.
        seed: The seed for a network's training.
        outcome: The outcome to improve. By default it is the primary one.
        cluster: The unit of independence: "task", "episode" or another column. By default, tasks if there are any.
        shadow: "auto" uses shadow verdicts if the log's tests allow it, and "off" never does.
        features: The features that the routers may read. By default they may read all.
        spend: The logged cost column that the budgets are on, such as "cost_usd". By default they are on `cost`, or
            on reviews if that is 0.
        arm_features: As for `train`.

    Returns:
        A `Frontier` with one row per budget.

    Examples:
        >>> import policies, sim
        >>> result = policies.frontier(sim.simulate("tabular", 300), cost=0.02, depth=1)
        >>> table = result.to_frame()[["reviews", "net_gain", "rule"]]
    """
    log, learn = log.settled(), learner_named(learner, depth, seed)
    objective = Objective.of(log, outcome, cost)
    if (column := spend and result_column(log, spend)) and column not in cost_names(log):
        raise InputError(f"spend is {shown(spend)}, but must name one of the log's cost_NAME columns.")
    setup = CrossFitting.of(log, objective, features, cluster, shadow, arm_features)
    columns = [column] if column else []
    prepared = Preparation(setup, with_folds=True, budgeted=[column or REVIEWS])
    has_prices = not column and objective.prices.any()
    spending = Spending(log, objective.prices) if has_prices else prepared.spending[column or REVIEWS]
    # A price that exceeds the outcome's whole range cannot be in its units, so it is taken to be money. Policy
    # iteration then ignores the prices, since it could not weigh them against the outcome.
    is_too_dear = objective.prices.max() >= np.ptp(setup.fit(objective.outcome.name).outcome_range) > 0
    is_money = bool(column or objective.prices[0] or log.arms.named or is_too_dear)
    sets, gains = prepared.training_sets(ITERATIONS, (lambda _: 0 * prepared.costs) if is_money else None)
    points = _operating_points(prepared, learn, sets, gains(), spending, (0.0, *_SHARES) if is_money else _SHARES)
    result = setup.evaluate_out_of_fold(
        {name: [each.probabilities for each in points[name][1:]] for name in points}, columns
    )

    def estimates(result: ope.Evaluation, name: str, widen: Any = lambda estimate: estimate) -> dict[str, Any]:
        prices = objective.prices.tolist()
        row = {"reviews": result.value(name, REVIEWS).value}
        row[_SPENT] = result.value(name, column).value if column else result.spent(name, prices)
        row |= widen(result.value(name)).columns("value", "value_") | widen(result.gain(name)).columns("gain")
        is_priced = not (is_too_dear or (column and not objective.prices.any()))
        row |= (widen(result.net_gain(name, prices)) if is_priced else UNKNOWN).columns("net_gain", "net_")
        about = {"outcome": objective.outcome.name, "better": objective.outcome.better, **log.arms.control_column}
        return row | about | {"diagnostics": result._diagnostics(name)}

    rows = []
    for name, (point, *_) in points.items():
        row = estimates(result, name, double_variance) | {"price": np.nan if is_money else point.thresholds.max()}
        row |= {"multiplier": point.multiplier, "rule": describe(point.model(), learner)}
        rows.append({"point": f"{row[_SPENT]:.3g} spent" if is_money else f"{row[REVIEWS]:.2f} reviews", **row})
    table = with_diagnostics(pd.DataFrame(rows), "point").drop(columns="point")

    fixed = {str(log.arms[arm]): arm for arm in _arms_to_show(sets[0], spending)}
    with gathered_warnings(pass_on=False):
        always = setup.evaluate(log, {name: setup.mask.fixed(arm) for name, arm in fixed.items()}, columns)
    arms = pd.DataFrame([{"arm": log.arms[arm], **estimates(always, name)} for name, arm in fixed.items()])
    notes = (
        f"Gains in {objective.outcome.name} are over {str(setup.mask.baseline)!r}, for the {learner} learner, and are "
        "cross-fitted. Each interval holds for its own row only. The best row looks better than it is, so confirm it.",
        *log.arms.control_notes,
        _MULTIPLIER_NOTE if is_money else _PRICE_NOTE,
        *(
            [f"Only the {len(fixed)} arms that look best for their cost are shown as fixed."]
            if len(fixed) < log.n_arms
            else []
        ),
        setup.clusters.announce(),
        objective.outcome.direction_note,
    )
    label = f"{column} per episode" if column else "Spent per episode" if has_prices else ""
    return Frontier(table, notes, with_diagnostics(arms, "arm", silent=list(Code)), label)


def _operating_points(
    prepared: Preparation,
    learn: Learner,
    sets: list[TrainingSet],
    gains: Floats,
    spending: Spending,
    shares: tuple[float, ...],
) -> dict[str, list[OperatingPoint]]:
    """Return each budget's operating points: the whole log's, and then each fold's."""
    fitted, free = in_parallel(learn, sets), np.zeros(len(spending.extra))
    least, most = spending.least, OperatingPoint(fitted[0], free, free).spends(spending)
    points = {}
    for limit in dict.fromkeys(least + share * max(most - least, 0) for share in shares):
        budgets = Budgets({_SPENT: spending}, {_SPENT: limit})
        multiplier = budgets.multipliers(gains)[_SPENT]
        own = fitted
        if spending.by_row is not None and multiplier:  # as in `train`, the varying part of the cost is in the scores
            variation = prepared.on_eligible(multiplier * spending.variation)
            own = in_parallel(learn, [each.less(variation) for each in sets])
        start = multiplier or first_guess(gains, spending.extra)
        points[str(limit)] = in_parallel(lambda each: budgets.tighten(each, free, spending.extra, start), own)  # noqa: B023
    return points


def _arms_to_show(data: TrainingSet, spending: Spending) -> list[int]:
    """Return every arm or, of very many, the control, the dearest, and those nearest to the best that costs no more."""
    gains = np.r_[0.0, data.weight @ data.smoothed]
    order = np.lexsort((-gains, spending.means))
    shortfall = np.empty(len(order))
    shortfall[order] = np.maximum.accumulate(gains[order]) - gains[order]
    shortfall[[0, order[-1]]] = -1
    return sorted(np.argsort(shortfall, kind="stable")[:_MAX_FIXED_ARMS].tolist())
