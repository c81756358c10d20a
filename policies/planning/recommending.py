"""Pricing each design's forecast, and choosing among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.arrays import Bools, Floats
from policies.planning.forecasts import BRANCHES, PER_CALL, REGIMES, SE_EPISODES, SPLIT_TEST, Forecast

COLUMNS = (
    *("design", "shadow", "policy", "se", "episodes", "reviews", "shadow_reviews", "cost"),
    *("episodes_to_select", "trusted", "recommended", "note"),
)

# The more calls a design randomizes, the more it tells about effects and other policies, and the more it gives a
# learner. So the first of these is taken that costs at most this multiple of the cheapest.
_PREFERENCE, _ALLOWED_COST = (PER_CALL, REGIMES, SPLIT_TEST), 2.0
# A design stays in the running if it is trusted at up to this multiple of the least size at which any design is.
_SIZE_TOLERANCE = 2.0


@dataclass(frozen=True)
class Prices:
    """The price of an episode, and of a review, whether real or shadow."""

    episode: float
    review: float

    def of(self, episodes: Floats, reviews: Floats) -> Floats:
        """Return the cost of each trial, or NaN if no price is known."""
        return episodes * self.episode + reviews * self.review if self.episode or self.review else episodes * np.nan


def choose(forecasts: Sequence[Forecast], costs: Floats, trusted: Bools) -> Forecast:
    """Return the most preferred design that is trusted, and costs not much more than the cheapest that is."""
    costs = np.where(trusted & ~np.isnan(costs), costs, np.inf)
    eligible = np.flatnonzero((costs <= _ALLOWED_COST * costs.min()) & (trusted | ~trusted.any())).tolist()
    return forecasts[min(eligible, key=lambda k: (_PREFERENCE.index(forecasts[k].name), costs[k]))]


def choose_at_size(forecasts: Sequence[Forecast], episodes: int) -> Forecast:
    """Choose for a trial whose size is fixed. If no design would be trusted, choose among those that come nearest."""
    to_trust = np.array([each.episodes_to_trust for each in forecasts])
    enough = episodes if to_trust.min() <= episodes else _SIZE_TOLERANCE * to_trust.min()
    return choose(forecasts, _largest_variances(forecasts), to_trust <= enough)


def _largest_variances(forecasts: Sequence[Forecast]) -> Floats:
    """Return the variance of each design's hardest candidate, shape [designs], or NaN if none is known."""
    variances = pd.DataFrame([each.variances for each in forecasts])
    return variances.where(variances > 0).max(axis=1).to_numpy()


def compare(
    forecasts: Sequence[Forecast],
    candidates: Sequence[str],
    to_detect: Callable[[Floats], Floats],
    to_select: Callable[[Floats], Floats],
    holdout: float,
    prices: Prices,
) -> tuple[pd.DataFrame, Forecast]:
    """Return `Sizing.designs`, and the forecast that is recommended.

    Args:
        forecasts: One for each design.
        candidates: Their names.
        to_detect: Gives the episodes that detect the effect, from variances.
        to_select: The same, with an allowance for the number of tests.
        holdout: The share of the episodes that `select` sets aside.
        prices: Without any, designs are compared by their episodes.
    """
    variances, to_trust = _largest_variances(forecasts), np.ceil([each.episodes_to_trust for each in forecasts])
    # A trial that is large enough to detect the effect may be too small to be trusted. It is then enlarged, unless that
    # would take far more episodes than another design needs to be trusted.
    is_log = np.array([each.name != BRANCHES for each in forecasts])  # Whether branches are possible is not known.
    affordable = np.fmax(to_detect(variances), _SIZE_TOLERANCE * to_trust[is_log].min())
    trusted = np.isfinite(to_trust) & ((to_trust <= affordable) | ~is_log)
    least = np.where(trusted, to_trust, 0)
    episodes = np.maximum(to_detect(variances), least)
    table = pd.DataFrame({"design": each.name, "shadow": each.shadow} for each in forecasts).assign(
        episodes=episodes,
        reviews=np.ceil(episodes * [each.reviews for each in forecasts]),
        shadow_reviews=np.ceil(episodes * [each.shadow_reviews for each in forecasts]),
        episodes_to_select=np.ceil(np.maximum(to_select(variances), least) / (1 - holdout)),
        trusted=trusted,
    )
    table["cost"] = costs = prices.of(episodes, (table["reviews"] + table["shadow_reviews"]).to_numpy())
    logs = [each for each in forecasts if each.name != BRANCHES]
    chosen = choose(logs, (episodes if np.isnan(costs).all() else costs)[is_log], trusted[is_log])
    table["recommended"] = [each is chosen for each in forecasts]
    table["note"] = ["" if ok else _why_not_trusted(needed) for ok, needed in zip(trusted, to_trust, strict=True)]
    table["policy"] = [list(candidates)] * len(forecasts)
    table["se"] = [each.se for each in forecasts]
    table = table.explode(["policy", "se"], ignore_index=True).astype({"policy": "str", "se": float})
    order = [*_PREFERENCE, BRANCHES].index
    return table[list(COLUMNS)].sort_values(
        "design", key=lambda names: names.map(order), kind="stable", ignore_index=True
    ), chosen


def _why_not_trusted(episodes: float) -> str:
    if np.isinf(episodes):
        return "some episodes could not follow a candidate or the baseline, however large the trial"
    size = f"about {float(f'{episodes:.2g}'):,.0f}" if episodes < 1e9 else "over a billion"
    return f"too few episodes would follow each policy from start to end, unless the trial had {size} episodes"


def by_design(designs: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each design of `Sizing.designs`, with the root mean square of its standard errors."""
    groups = designs.assign(se=designs["se"] ** 2).drop(columns="policy").groupby(["design", "shadow"], sort=False)
    return groups.first().assign(se=groups["se"].mean() ** 0.5).reset_index()


def explain(designs: pd.DataFrame) -> list[str]:
    """Return the sentences that say which design is recommended, and why."""
    rows = by_design(designs)
    rows["name"] = rows["design"] + rows["shadow"].map({True: " with", False: " without"}) + " shadow verdicts"
    rows["price"], unit = (rows["cost"], "cost") if rows["cost"].notna().any() else (rows["episodes"], "episodes")
    branches, rows = rows[rows["design"] == BRANCHES].nsmallest(1, "price"), rows[rows["design"] != BRANCHES]
    chosen, cheapest = rows[rows["recommended"]].iloc[0], rows[rows["trusted"]].sort_values("price").head(1)
    reason = "It is the cheapest of the designs whose rows would be trusted."
    for other in cheapest[cheapest["price"] < chosen["price"]].to_dict("records"):
        reason = (
            f"It needs {chosen['price'] / other['price']:.2f} times the {unit} of {other['name']}, but randomizes more "
            "calls, which gives effects and training data."
        )
    return [
        f"Recommended: {chosen['name']}. {reason if chosen['trusted'] else 'No design would be trusted.'}",
        *(f"Not trusted: {row.name}, because {row.note}." for row in rows[~rows["trusted"]].itertuples()),
        *(
            f"If the agent can be replayed in a sandbox, {row['name']} need {row['price'] / chosen['price']:.2f} "
            f"times the {unit}, counting only fresh steps. See `stepin branch`."
            for row in branches.dropna(subset="price").to_dict("records")
        ),
        f"In the second table, se is a gain's standard error at {SE_EPISODES:,} episodes, as a root mean square over "
        "the candidates. Each trial is large enough for all of them, and any cost includes its shadow reviews.",
    ]
