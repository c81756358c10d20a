"""The test of a frozen policy on episodes that played no part in choosing it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ope.analysis.gains.prices import check_cost
from ope.analysis.results import Result
from ope.errors import InputError
from ope.inference.estimate import Estimate
from ope.policy import Policy
from policies.rules.rule import rule

Rollout = Callable[[Policy], pd.DataFrame]


@dataclass(frozen=True, eq=False, repr=False)
class Confirmation(Result):
    """One row per rival. `net_gain` is the gain less the cost of the extra reviews."""

    headline = (
        "against",
        "gain",
        "low",
        "high",
        "extra_reviews",
        "net_gain",
        "net_low",
        "net_high",
        "verdict",
    )

    @property
    def verdict(self) -> str:
        """confirmed if the policy beats every rival, refuted if any rival beats it, and undecided otherwise."""
        verdicts = set(self.table["verdict"]) - {"same"}
        return "refuted" if "refuted" in verdicts else "confirmed" if verdicts == {"confirmed"} else "undecided"


def confirm(
    policy: Policy, rollout: Rollout, *, cost: float = 0.0, against: Mapping[str, Policy] | None = None
) -> Confirmation:
    """Run the policy and its rivals, "never" and "always" unless given, and compare them net of cost.

    `rollout(policy)` must run fresh episodes and give one row for each, with `outcome`, `reviews` and
    optionally `task`. If some reviews are dearer than others, give their total price in `cost_review`, and
    `cost` is then charged per unit of that. Rows are paired by position, so every call must run the same
    tasks in the same order.
    """
    check_cost(cost)
    rivals = against or {name: rule(name) for name in ("never", "always")}
    ours = _checked(rollout(policy), None)
    by_task = "task" in ours and ours["task"].nunique() >= 2
    cluster = pd.factorize(ours["task"], use_na_sentinel=False)[0] if by_task else np.arange(len(ours))
    rows, charged = [], "cost_review" if "cost_review" in ours else "reviews"
    alike = bool((ours[charged] == ours["reviews"]).all())
    for name, rival in rivals.items():
        same = str(rival) == str(policy)
        theirs = ours if same else _checked(rollout(rival), ours)
        gain, extra, spent = (
            ours[k].to_numpy(dtype=float) - theirs[k].to_numpy(dtype=float) for k in ("outcome", "reviews", charged)
        )
        net = Estimate.from_scores(gain - cost * spent, cluster)
        low, high = net.interval()
        alike &= bool((spent == extra).all())
        rows.append(
            {
                "against": name,
                "value": float(ours["outcome"].mean()),
                "rival_value": float(theirs["outcome"].mean()),
                **Estimate.from_scores(gain, cluster).columns("gain"),
                "reviews": float(ours["reviews"].mean()),
                "extra_reviews": float(extra.mean()),
                **net.columns("net_gain", "net_"),
                "episodes": len(ours),
                "verdict": "same" if same else "confirmed" if low > 0 else "refuted" if high < 0 else "undecided",
            }
        )
    unit = "review" if alike else "unit of cost_review"
    note = (
        f"{len(ours):,} fresh episodes per policy, paired, at a cost of {cost:g} per {unit}. 95% intervals are "
        f"clustered by {'task' if by_task else 'episode'} ({cluster.max() + 1:,} clusters)."
    )
    return Confirmation(pd.DataFrame(rows), (note,))


def _checked(episodes: pd.DataFrame, first: pd.DataFrame | None) -> pd.DataFrame:
    needed = ["outcome", "reviews"] + ["cost_review"] * ("cost_review" in (episodes if first is None else first))
    if len(episodes) < 2 or not set(needed) <= set(episodes.columns) or episodes[needed].isna().to_numpy().any():
        raise InputError(
            "The rollout must give two or more episodes, each with an outcome and a count of reviews. "
            "Give a crashed episode a declared outcome rather than dropping it."
        )
    if first is not None and (
        len(episodes) != len(first) or list(episodes.get("task", [])) != list(first.get("task", []))
    ):
        raise InputError(
            "The rollout ran different tasks for different policies. Run the same ones, in the same order."
        )
    return episodes
