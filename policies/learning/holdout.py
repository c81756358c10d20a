"""Holding out part of a log from a search, so that the search's winner can be measured without selection bias."""

from dataclasses import replace

import numpy as np

from ope.errors import InputError, LogError
from ope.inference.clusters import Clusters
from ope.log.model import Log
from ope.models.fit import fit


def split_log(
    log: Log, clusters: Clusters, share: float, seed: int, outcomes: list[str], features: tuple[str, ...], shadow: bool
) -> tuple[Log, Log]:
    """Return `(search_log, test_log)`, where `test_log` has a random `share` of the clusters.

    A part of the log has less power to reject the shadow assumption than the whole has. The assumption is therefore
    tested on the whole log, for each of the `outcomes`, and the result applies to both parts.
    """
    if not 0 <= share < 1 or seed < 0:
        raise InputError(
            f"holdout is {share} and seed is {seed}. Use a holdout from 0 to below 1, and a seed of 0 or more."
        )
    count = round(share * clusters.count)
    if share > 0 and not 2 <= count <= clusters.count - 2:
        fix = "Use --cluster episode." if clusters.by == "task" else "Log more episodes."
        raise LogError(
            f"{log.source}: has too few {clusters.by}s ({clusters.count}) to train on some and test on others. {fix}"
        )
    picked = np.random.default_rng(seed).permutation(np.unique(clusters.of_episode))[:count]
    held = np.isin(clusters.of_episode, picked)

    tests = [fit(log, outcome, features, shadow).shadow for outcome in outcomes]
    changed = {name for test in tests for name in test.changed_by_approval}
    whole = replace(log, changed_by_approval=tuple(sorted(changed)))
    if not all(test.used for test in tests):
        whole = replace(whole, rows=log.rows.drop(columns=log.family("shadow_verdict")))
    return whole.select(~held), whole.select(held)
