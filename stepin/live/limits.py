"""A trial's limits on episodes and reviews. Their counters are in the database, so they bind every process."""

from stepin.live import store
from stepin.live.design import Design
from stepin.live.stopping import check_stop_conditions

_LIMIT = "limit: "  # Part of the stored format: in the column `stopped`, it tells a limit from a stop condition.


def enrol(connection: store.Connection, design: Design) -> bool:
    """Count a new episode and return True, or return False if the trial has stopped."""
    store.add_exposure(connection, design.plan_key)
    if design.plan:
        used = store.exposure(connection, design.plan_key)
        assert used is not None
        check_stop_conditions(connection, design.plan, used)
        if (limit := design.plan.terms.limits.episodes) and used["episodes"] >= limit:
            store.stop(connection, design.plan_key, f"{_LIMIT}{limit:,} episodes")
            return False
    if reviews_have_stopped(connection, design):
        return False
    store.count_episode(connection, design.plan_key)
    return True


def reviews_have_stopped(connection: store.Connection, design: Design) -> bool:
    """Return whether the limit on reviews or a stop condition has been reached.

    Either one ends randomization at once. A limit on episodes does not: running episodes are randomized to their end.
    """
    if design.max_reviews is None and design.plan is None:
        return False
    if (used := store.exposure(connection, design.plan_key)) is None:
        return False
    limits = (design.max_reviews, design.plan.terms.limits.reviews if design.plan else None)
    if reached := [limit for limit in limits if limit is not None and used["reviews"] >= limit]:
        store.stop(connection, design.plan_key, f"{_LIMIT}{min(reached):,} reviews")
        return True
    return used["stopped"] is not None and not used["stopped"].startswith(_LIMIT)
