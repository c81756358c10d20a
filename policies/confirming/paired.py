"""Contrasts from rollouts that run the same tasks under each policy."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ope.arrays import Ints
from ope.errors import InputError, choices, shown
from ope.files.names import find_name
from ope.inference.estimate import Estimate
from policies.confirming.contrast import Contrast, mean_difference


def checked(episodes: pd.DataFrame | None, first: pd.DataFrame | None = None) -> pd.DataFrame:
    """`first` is the batch that these episodes are paired with."""
    if episodes is None or (
        first is not None
        and (len(episodes) != len(first) or list(episodes.get("task", [])) != list(first.get("task", [])))
    ):
        raise InputError(
            "The rollout ran different tasks for different policies. Run the same ones, in the same order."
        )
    columns = (episodes if first is None else first).columns
    needed = list(
        {"outcome", "reviews", *(name for name in columns if name == "cost_review" or name.startswith("outcome"))}
    )
    if len(episodes) < 2 or not set(needed) <= set(episodes.columns) or episodes[needed].isna().to_numpy().any():
        raise InputError(
            "The rollout must give two or more episodes, each with an outcome and a count of reviews. "
            "Give a crashed episode a declared outcome rather than dropping it."
        )
    return episodes


def clusters_of(episodes: pd.DataFrame, cluster: str | None) -> tuple[str, Ints]:
    if cluster not in (None, "task", "episode"):
        raise InputError(f"cluster is {shown(cluster)}, but must be 'task' or 'episode'.")
    if cluster != "episode" and "task" in episodes and episodes["task"].nunique() >= 2:
        return "task", pd.factorize(episodes["task"], use_na_sentinel=False)[0]
    return "episode", np.arange(len(episodes))


def paired_contrast(
    ours: pd.DataFrame,
    theirs: pd.DataFrame,
    cluster: Ints,
    cost: float,
    outcome: str,
    guards: Sequence[str],
    early: bool,
) -> Contrast:
    def change(column: str) -> np.ndarray:
        return ours[column].to_numpy(dtype=float) - theirs[column].to_numpy(dtype=float)

    def difference(column: str, charge: np.ndarray | float = 0.0) -> Estimate:
        seen = np.concatenate([ours[column], theirs[column]]).astype(float)
        return mean_difference(change(column) - charge, cluster, seen, early)

    outcome = _outcome_column(outcome, ours)
    return Contrast(
        episodes=len(ours),
        value=float(ours[outcome].mean()),
        rival_value=float(theirs[outcome].mean()),
        reviews=float(ours["reviews"].mean()),
        extra_reviews=float(change("reviews").mean()),
        gain=difference(outcome),
        net_gain=difference(outcome, cost * change("cost_review" if "cost_review" in ours else "reviews")),
        guards={column: difference(column) for column in (_outcome_column(name, ours) for name in guards)},
    )


def _outcome_column(asked: str, episodes: pd.DataFrame) -> str:
    names = [name for name in episodes.columns if name.startswith("outcome")]
    if (found := find_name(asked, names) or find_name(f"outcome_{asked}", names)) is None:
        raise InputError(f"The rollout gives no outcome {shown(asked)}. {choices(asked, names)}")
    return found
