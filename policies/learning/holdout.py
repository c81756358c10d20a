"""Holding out part of a log from a search, so that the search's winner can be measured without selection bias."""

from dataclasses import replace

import numpy as np

from ope.arrays import Ints
from ope.errors import InputError, LogError
from ope.inference.clusters import Clusters
from ope.log.model import Log
from ope.models.fit import fit


def unsplit_groups(log: Log, clusters: Clusters) -> Ints:
    """Return the groups that a fold or a holdout keeps whole, shape [episodes]: clusters, joined if they share a block.

    Clusters that cut across blocks, as users may, can chain most of the log into one group. The groups are then the
    blocks alone, since splitting a block biases the estimate of any policy, and not only that of a learned one.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    cluster, block = clusters.of_episode, log.block_of_episode
    nodes = cluster.max() + block.max() + 2
    links = coo_array((np.ones(len(block)), (cluster, cluster.max() + 1 + block)), shape=(nodes, nodes))
    joined = connected_components(links, directed=False)[1][cluster].astype(np.int64)
    return block if np.bincount(joined).max() > max(len(joined) / 2, np.bincount(cluster).max()) else joined


def split_log(
    log: Log, clusters: Clusters, share: float, seed: int, outcomes: list[str], features: tuple[str, ...], shadow: bool
) -> tuple[Log, Log]:
    """Return `(search_log, test_log)`, where `test_log` has a random `share` of the `unsplit_groups`.

    A part of the log has less power to reject the shadow assumption than the whole has. The assumption is therefore
    tested on the whole log, for each of the `outcomes`, and the result applies to both parts.
    """
    if not 0 <= share < 1 or seed < 0:
        raise InputError(
            f"holdout is {share} and seed is {seed}. Use a holdout from 0 to below 1, and a seed of 0 or more."
        )
    groups = unsplit_groups(log, clusters)
    distinct = np.unique(groups)
    count = round(share * len(distinct))
    if share > 0 and not 2 <= count <= len(distinct) - 2:
        unit, fix = clusters.by, "Log more episodes." if clusters.by == "episode" else "Use --cluster episode."
        if len(distinct) != clusters.count:
            unit, fix = "block", f"A block shares its {' and '.join(log.blocks)}. Log more of them."
        raise LogError(
            f"{log.source}: has too few {unit}s ({len(distinct)}) to train on some and test on others. {fix}"
        )
    held = np.isin(groups, np.random.default_rng(seed).permutation(distinct)[:count])

    tests = [fit(log, outcome, features, shadow).shadow for outcome in outcomes]
    changed = {name for test in tests for name in test.changed_by_approval}
    whole = replace(log, changed_by_approval=tuple(sorted(changed)))
    if not all(test.used for test in tests):
        whole = replace(whole, rows=log.rows.drop(columns=log.family("shadow_verdict")))
    return whole.select(~held), whole.select(held)
