"""The episodes of a running trial that can be analysed so far."""

import numpy as np
import pandas as pd

from ope.arrays import Bools
from ope.errors import LogError, choices, shown
from ope.files.names import find_name
from ope.log.live.rows import STARTED
from ope.log.model import Log


def finished_in_order(log: Log, outcome: str, order: str | None = None) -> Bools:
    """Those that started before the first that has no outcome yet.

    Reviewed episodes finish later, so taking all that have finished would favour the unreviewed. `order` names a
    column of start times. Without one, a live trial's own are used, or the ids must count up.
    """
    finished = np.isfinite(log.outcomes(outcome))
    if order is None and (finished.all() or not finished.any()):
        return finished
    start = _start_times(log, order or (STARTED if STARTED in log.rows else None))
    return start < start[~finished].min(initial=np.inf)


def _start_times(log: Log, order: str | None) -> np.ndarray:
    if order is None:
        parts = log.by_episode("episode").astype("str").str.extract(r"^(\D*)(\d+)$")
        if parts.isna().any(axis=None) or parts[0].nunique() > 1:
            raise LogError(
                f"{log.source}: some episodes have no outcome yet, and the ids do not say which started first. "
                "Name a column of start times with --order."
            )
        return parts[1].astype(float).to_numpy()
    if (name := find_name(order, log.rows.columns)) is None:
        raise LogError(f"{log.source}: has no column {shown(order)} to order by. {choices(order, log.rows.columns)}")
    values = log.by_episode(name)
    if values.dtype == "category":
        values = pd.to_datetime(values.astype("str"), format="ISO8601", utc=True, errors="coerce")
    if values.isna().any():
        episode = log.by_episode("episode")[values.isna()].iloc[0]
        raise LogError(
            f"{log.source}: the first row of episode {shown(episode)} has no readable {shown(name)}. "
            "Write a number, or a time such as 2026-01-31T09:30:00Z."
        )
    return values.rank(method="min").to_numpy()
