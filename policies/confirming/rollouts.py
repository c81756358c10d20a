"""Reading the batches of paired rollouts, which run the same tasks in the same order under each policy."""

import numpy as np
import pandas as pd

from ope.errors import InputError, choices, shown
from ope.files.names import find_name
from ope.inference.clusters import Clusters


def check_batch(batch: pd.DataFrame | None, reference: pd.DataFrame) -> pd.DataFrame:
    """Return the batch, after checking that it is complete and has the same tasks as the batch it is paired with."""
    if batch is None or len(batch) != len(reference) or list(batch.get("task", [])) != list(reference.get("task", [])):
        raise InputError(
            "The rollout ran different tasks for different policies. Run the same ones, in the same order."
        )
    needed = ["outcome", "reviews", *reference.filter(regex="^outcome|^cost_review$")]
    if len(batch) < 2 or not set(needed) <= set(batch) or batch[needed].isna().any(axis=None):
        raise InputError(
            "The rollout must give two or more episodes, each with an outcome and a count of reviews. "
            "Give a crashed episode a declared outcome rather than dropping it."
        )
    return batch


def clusters_of(episodes: pd.DataFrame, cluster: str | None) -> Clusters:
    """Cluster a rollout's episodes by task, unless it has fewer than two tasks or `cluster` names another column."""
    if cluster in (None, "auto", "task"):
        cluster = "task" if "task" in episodes and episodes["task"].nunique() >= 2 else "episode"
    if cluster == "episode":
        return Clusters("episode", np.arange(len(episodes)))
    if (column := find_name(str(cluster), episodes.columns)) is None:
        hint = choices(str(cluster), ["episode", *episodes.columns])
        raise InputError(f"cluster is {shown(cluster)}, but the rollout gives no such column. {hint}")
    return Clusters(column, pd.factorize(episodes[column], use_na_sentinel=False)[0])


def outcome_column(asked: str, episodes: pd.DataFrame) -> str:
    """Return the rollout's column for an outcome, which may be named with or without its prefix."""
    names = [name for name in episodes.columns if name.startswith("outcome")]
    if (found := find_name(asked, names) or find_name(f"outcome_{asked}", names)) is None:
        raise InputError(f"The rollout gives no outcome {shown(asked)}. {choices(asked, names)}")
    return found
