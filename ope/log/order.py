"""Find the order in which episodes started, and which episodes of a running trial can be analysed so far."""

import re

import numpy as np

from ope.arrays import Bools
from ope.errors import LogError, choices, shown
from ope.files.names import find_name
from ope.files.times import as_times
from ope.log.live.rows import STARTED
from ope.log.model import Log


def finished_in_order(log: Log, outcome: str, order: str | None = None) -> Bools:
    """Return a mask, shape [episodes], of the episodes that started before the first one that has no outcome yet.

    Reviewed episodes finish later, so taking every finished episode would favour the unreviewed ones. `order` names a
    column of start times. Without it, the order is that of `known_order`.
    """
    finished = np.isfinite(log.outcomes(outcome))
    if order is None and (finished.all() or not finished.any()):
        return finished
    if (start := known_order(log) if order is None else _start_times(log, order)) is None:
        raise LogError(
            f"{log.source}: some episodes have no outcome yet, and the ids do not say which started first. "
            "Name a column of start times with --order."
        )
    return start < start[~finished].min(initial=np.inf)


def known_order(log: Log) -> np.ndarray | None:
    """Return numbers that sort the episodes by their start, shape [episodes], or None if the log does not show it.

    They are a live trial's start times, or else the numbers in ids that count up, such as run1, run2, run3.
    """
    if STARTED in log.rows:
        return _start_times(log, STARTED)
    ids = log.by_episode("episode").astype("str")
    numbers = ids.str.removeprefix(re.split(r"\d", ids.iloc[0])[0])
    same_prefix = (ids.str.len() - numbers.str.len()).nunique() == 1
    counts_up = same_prefix and numbers.str.fullmatch("[0-9]+").all()
    return numbers.astype("float64[pyarrow]").to_numpy(float) if counts_up else None


def _start_times(log: Log, order: str) -> np.ndarray:
    if (name := find_name(order, log.rows.columns)) is None:
        raise LogError(f"{log.source}: has no column {shown(order)} to order by. {choices(order, log.rows.columns)}")
    times = as_times(log.by_episode(name))
    if (unreadable := np.isnan(times.values)).any():
        episode = shown(log.by_episode("episode")[unreadable].iloc[0])
        raise LogError(f"{log.source}: the first row of episode {episode} has no readable {shown(name)}. {times.fix}")
    return times.values
